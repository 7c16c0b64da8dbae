"""The few operations that exist only on the hardware."""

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

from jaxloss._formulas.numerics import Divide

# Pallas's interpreter runs none of these. The tests set this to get plain equivalents.
interpreted = False


def fast_divide(layout: Any) -> Divide:
    """Division in two instructions, within 2 ulp, for divisors that are normal numbers."""
    if interpreted:
        return jnp.divide

    def invert(register: Any) -> Any:
        inverses = [
            llvm.inline_asm(
                ir.F32Type.get(), [vector.extract(register, [], [i])], "rcp.approx.ftz.f32 $0, $1;", "=f,f"
            )
            for i in range(register.type.shape[0])
        ]
        return vector.from_elements(register.type, inverses)

    def divide(numerator: Array, divisor: Array) -> Array:
        result = plgpu.ShapeDtypeStruct(divisor.shape, divisor.dtype, layout=layout)

        @plgpu.inline_mgpu(arg_types=(layout,), return_type=result)
        def reciprocal(_: Any, x: Any) -> Any:
            registers = np.vectorize(invert, otypes=[object])(x.registers)
            return mgpu.FragmentedArray(_registers=registers, _layout=x.layout, _is_signed=None)

        return numerator * reciprocal(divisor)

    return divide


def load_bools(ref: Any, position: tuple[Any, ...], shape: tuple[int, ...], layout: Any) -> Array:
    """One element of a bool array, or the tile of `shape` that starts there.

    XLA stores a bool in a byte, but Mosaic would read it as a bit. Converting the array
    beforehand would cost a pass over memory, so this reads the bytes where they are.
    """
    if interpreted:
        return ref[*position[:-1], pl.ds(position[-1], shape[0]) if shape else position[-1]]
    scalar = plgpu.Layout.WG_SPLAT(())
    result = plgpu.ShapeDtypeStruct(shape, jnp.int8, layout=layout if shape else scalar)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *[scalar] * len(position)), return_type=result)
    def load(_: Any, bits: Any, *position: Any) -> Any:
        as_bytes = ir.MemRefType.get(bits.type.shape, ir.IntegerType.get_signless(8))
        array = utils.ptr_as_memref(utils.memref_ptr(bits), as_bytes)
        *row, start = (arith.index_cast(ir.IndexType.get(), p.registers.item()) for p in position)
        if not shape:
            return mgpu.FragmentedArray.splat(memref.load(array, [*row, start]), (), is_signed=True)
        tile = mgpu.memref_slice(array, (*row, mgpu.ds(start, shape[0])))
        vector_size = layout.to_mgpu().vec_size
        return mgpu.FragmentedArray.load_strided(tile, is_signed=True, vec_size=vector_size)

    return load(ref, *(jnp.asarray(index, jnp.int32) for index in position)) != 0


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
