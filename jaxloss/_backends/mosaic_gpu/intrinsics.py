"""The few operations that exist only on the hardware."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, vector

from jaxloss._backends.mosaic_gpu.geometry import LANES

# Pallas's interpreter runs none of these. The tests set this to get plain equivalents.
interpreted = False

SCALAR = plgpu.Layout.WG_SPLAT(())
# JAX 0.12 must be told that an input is only read. JAX 0.11 cannot be.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}
_INPUT = plgpu.RefType(**_READ_ONLY)
# Runs `code` with `from` at the thread $0's share of the bytes that start at $1.
_OF_EACH_THREAD = "{{ .reg .b64 from; mad.wide.u32 from, $0, {share}, $1; {code} }}"


def fast_reciprocal(layout: Any) -> Callable[[Array], Array]:
    """One instruction, within 1 ulp for normal numbers."""
    if interpreted:
        return jnp.reciprocal
    return lambda divisor: _of_each_float("rcp.approx.ftz.f32 $0, $1;", divisor, layout)


def exchanged(values: Array, distance: int, layout: Any) -> Array:
    """The float32 `values` of the thread whose index differs in the bit `distance`."""
    if interpreted:
        return values[jnp.arange(len(values)) ^ distance]
    code = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;"
    return _of_each_float(code, values, layout, has_side_effects=True)


def _of_each_float(code: str, values: Array, layout: Any, **traits: Any) -> Array:
    def of_register(register: Any) -> Any:
        elements = (vector.extract(register, [], [i]) for i in range(register.type.shape[0]))
        found = [llvm.inline_asm(ir.F32Type.get(), [x], code, "=f,f", **traits) for x in elements]
        return vector.from_elements(register.type, found)

    result = plgpu.ShapeDtypeStruct(values.shape, values.dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=result)
    def of_array(_: Any, x: Any) -> Any:
        registers = np.vectorize(of_register, otypes=[object])(x.registers)
        return mgpu.FragmentedArray(_registers=registers, _layout=x.layout, _is_signed=None)

    return of_array(values)


def load_bytes(ref: Any, position: tuple[Any, ...], shape: tuple[int, ...], layout: Any) -> Array:
    """One element of a bool array, or the tile of `shape` that starts there, as int8.

    XLA stores a bool in a byte, but Mosaic would read it as a bit. Converting the array
    beforehand would cost a pass over memory, so this reads the bytes where they are.
    """
    if interpreted:
        return ref[*position[:-1], pl.ds(position[-1], shape[0]) if shape else position[-1]].astype(
            jnp.int8
        )
    result = plgpu.ShapeDtypeStruct(shape, np.dtype(np.int8), layout=layout if shape else SCALAR)

    @plgpu.inline_mgpu(arg_types=(_INPUT, *[SCALAR] * len(position)), return_type=result)
    def load(_: Any, array: Any, *position: Any) -> Any:
        window = _window(array, position, math.prod(shape))
        if not shape:
            element = memref.load(window, [mgpu.c(0, ir.IndexType.get())])
            return mgpu.FragmentedArray.splat(element, (), is_signed=True)
        vector_size = layout.to_mgpu().vec_size
        return mgpu.FragmentedArray.load_strided(window, is_signed=True, vec_size=vector_size)

    return load(ref, *map(jnp.int32, position))


def gather(ref: Any, places: Array, layout: Any) -> Array:
    """`ref[places]`, for a flat array and a layout of single elements. Bools come as int8."""
    dtype = jnp.dtype(jnp.int8 if ref.dtype == jnp.bool_ else ref.dtype)
    if interpreted:
        return ref[...][places].astype(dtype)
    result = plgpu.ShapeDtypeStruct(places.shape, dtype, layout=layout)
    is_signed = jnp.issubdtype(dtype, jnp.signedinteger) if dtype.kind in "iu" else None

    @plgpu.inline_mgpu(arg_types=(_INPUT, layout), return_type=result)
    def load(_: Any, array: Any, places: Any) -> Any:
        array = _as_stored(array)
        single = ir.VectorType.get((1,), array.type.element_type)

        def load_one(place: Any) -> Any:
            return vector.broadcast(single, memref.load(array, [_index(place)]))

        registers = np.vectorize(load_one, otypes=[object])(places.registers)
        return mgpu.FragmentedArray(
            _registers=registers, _layout=places.layout, _is_signed=is_signed
        )

    return load(ref, places)


def scatter(ref: Any, places: Array, values: Array, layout: Any) -> None:
    """`ref[places] = values`, likewise. It waits for no other thread."""
    if interpreted:
        ref[...] = ref[...].at[places].set(values)
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout))
    def store(_: Any, array: Any, places: Any, values: Any) -> None:
        for place, value in zip(places.registers.flat, values.registers.flat, strict=True):
            memref.store(vector.extract(value, [], [0]), array, [_index(place)])

    store(ref, places, values)


def accumulate(accumulator: Any, registers: Array, ref: Any) -> None:
    """Starts `accumulator += registers @ ref` on the tensor cores."""

    def through_memory(staging: Any) -> None:
        own = staging.at[lax.axis_index("warpgroup")]
        own[...] = registers
        plgpu.wgmma(accumulator, own, ref)

    if interpreted:
        staging = plgpu.SMEM((lax.axis_size("warpgroup"), *registers.shape), registers.dtype)
        pl.run_scoped(through_memory, staging, collective_axes="warpgroup")
    else:
        plgpu.wgmma(accumulator, registers, ref)


def add_to_global(source: Any, destination: Any, is_inside: Array) -> None:
    """Starts `destination += source`, from shared memory. The hardware skips what lies outside."""
    if interpreted:

        @pl.when(is_inside)
        def _() -> None:
            destination[...] += source[...]

    else:
        plgpu.copy_smem_to_gmem(source, destination, reduction_op="add")


def synchronise_warpgroup() -> None:
    """Waits for all four warps. The interpreter runs them as one."""
    if not interpreted:
        plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def prefetch(ref: Any, position: tuple[Any, ...], size: int, in_bulk: bool) -> None:
    """Asks the L2 cache for `size` elements, which must start and end on 16 bytes.

    One request in bulk makes a float32 sigmoid 12% faster than one from each thread.
    """
    if interpreted:
        return

    @plgpu.inline_mgpu(arg_types=(_INPUT, *[SCALAR] * len(position)))
    def request(_: Any, array: Any, *position: Any) -> None:
        pointer, length = address_of(array, position), size * ref.dtype.itemsize
        if in_bulk:
            code = f"@$0 cp.async.bulk.prefetch.L2.global [$1], {length};"
            run_ptx(code, [mgpu.single_thread_predicate(), pointer], "b,l")
        else:
            code = _OF_EACH_THREAD.format(share=length // LANES, code="prefetch.global.L2 [from];")
            run_ptx(code, [mgpu.thread_idx(), pointer], "r,l")

    request(ref, *map(jnp.int32, position))


def start_copy(ref: Any, position: tuple[Any, ...], held: Any) -> None:
    """Fills the flat array `held` in shared memory. Both ends must lie on 16 bytes."""
    if interpreted:
        held[...] = ref[*position[:-1], pl.ds(position[-1], held.shape[0])]
        return
    pieces = held.shape[0] * held.dtype.itemsize // 16
    code = f".reg .pred p; .reg .b32 to; setp.lt.u32 p, $0, {pieces % LANES};"
    code += "mad.lo.u32 to, $0, 16, $2;"
    for first in range(0, pieces, LANES):
        guard = "@p" if first + LANES > pieces else ""
        code += f"{guard} cp.async.cg.shared.global [to+{16 * first}], [from+{16 * first}], 16;"

    @plgpu.inline_mgpu(arg_types=(_INPUT, plgpu.RefType(), *[SCALAR] * len(position)))
    def copy(_: Any, array: Any, held: Any, *position: Any) -> None:
        thread = mgpu.thread_idx()
        to = llvm.ptrtoint(thread.type, utils.memref_ptr(held))
        operands = [thread, address_of(array, position), to]
        run_ptx(_OF_EACH_THREAD.format(share=16, code=code), operands, "r,l,r,~{memory}")

    copy(ref, held, *map(jnp.int32, position))


def wait_for_copies() -> None:
    if not interpreted:
        plgpu.inline_mgpu()(lambda _: run_ptx("cp.async.wait_all;", (), "~{memory}"))()
    synchronise_warpgroup()


def address_of(array: Any, position: tuple[Any, ...]) -> Any:
    return utils.memref_ptr(_window(array, position, 1))


def run_ptx(code: str, operands: Any = (), constraints: str = "") -> None:
    llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, code, constraints, has_side_effects=True)


def _window(array: Any, position: tuple[Any, ...], size: int) -> Any:
    """`size` elements of a memref."""
    *row, start = (arith.index_cast(ir.IndexType.get(), p.registers.item()) for p in position)
    return mgpu.memref_slice(_as_stored(array), (*row, mgpu.ds(start, size)))


def _as_stored(array: Any) -> Any:
    """A memref, with bools as the bytes that they are."""
    if mgpu.bitwidth(array.type.element_type) > 1:
        return array
    as_bytes = ir.MemRefType.get(array.type.shape, ir.IntegerType.get_signless(8))
    return utils.ptr_as_memref(utils.memref_ptr(array), as_bytes)


def _index(register: Any) -> Any:
    return arith.index_cast(ir.IndexType.get(), vector.extract(register, [], [0]))
