"""Launches a kernel whose inputs, outputs and scratch are pytrees."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxloss._core.mesh import varying, varying_axes

type Refs = dict[str, Any]

# Pallas updates no array whose type says that it differs between devices. This forgets that.
_as_if_shared = Primitive("jaxloss_as_if_shared")
_as_if_shared.def_abstract_eval(lambda type_: ShapedArray(type_.shape, type_.dtype))
mlir.register_lowering(_as_if_shared, lambda context, value: [value])


def launch(
    body: Callable[[Array, Any, Any, Any], None],
    inputs: Any,
    outputs: Any,
    *,
    grid: int,
    scratch: Any = None,
    cluster: int = 1,
    warpgroups: int | None = None,
) -> Any:
    """Calls `body(grid index, inputs, outputs, scratch)`, each a pytree as it was given.

    An output is a type, or an array that is updated in place.
    A cluster's blocks lie along the axis "block", and a block's warpgroups along "warpgroup".
    """
    wanted, structure = jax.tree.flatten(outputs)
    # Without barriers on both sides, XLA may hand the kernel a pointer into a larger array in
    # place of a slice. It may then be misaligned, or not be the buffer that is updated in place.
    arrays = {k: lax.optimization_barrier(v) for k, v in enumerate(wanted) if isinstance(v, Array)}
    updated = {place: jax.new_ref(_as_if_shared.bind(array)) for place, array in arrays.items()}
    fresh = {place: type_ for place, type_ in enumerate(wanted) if place not in updated}
    given, (spare, of_scratch) = jax.tree.leaves(inputs), jax.tree.flatten(scratch)

    def in_order(of_updated: Any, of_fresh: Any) -> Any:
        found = dict(zip([*updated, *fresh], [*of_updated, *of_fresh], strict=True))
        return jax.tree.unflatten(structure, [found[place] for place in sorted(found)])

    def named(*refs: Any) -> None:
        counts = map(len, (given, updated, fresh, spare))
        each = iter(refs)
        read, rewritten, written, held = (list(itertools.islice(each, n)) for n in counts)
        trees = jax.tree.unflatten(jax.tree.structure(inputs), read), in_order(rewritten, written)
        body(lax.axis_index("grid"), *trees, jax.tree.unflatten(of_scratch, held))

    named.__name__ = f"jaxloss_{body.__name__}"
    call = plgpu.kernel(
        named,
        out_type=list(fresh.values()),
        scratch_types=spare,
        grid=(grid,),
        grid_names=("grid",),
        cluster=(cluster,) if cluster > 1 else (),
        cluster_names=("block",) if cluster > 1 else (),
        num_threads=warpgroups,
        thread_name="warpgroup" if warpgroups else None,
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            unsafe_no_auto_barriers=True,  # Each kernel places the few that it needs.
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )
    found = call(*map(lax.optimization_barrier, given), *updated.values())
    frozen = {place: lax.optimization_barrier(jax.freeze(ref)) for place, ref in updated.items()}
    return in_order([varying(v, varying_axes(arrays[k])) for k, v in frozen.items()], found)


def filled(shape: tuple[int, ...], value: float, layout: Any, dtype: Any = jnp.float32) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, dtype), layout)
