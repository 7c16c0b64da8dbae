"""Launches a kernel whose inputs, outputs and scratch are named."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._core.job import Operands

type Refs = dict[str, Any]


def launch(
    body: Callable[[Array, Refs, Refs, Refs], None],
    inputs: Operands,
    outputs: Mapping[str, jax.ShapeDtypeStruct | Array],
    *,
    grid: int,
    scratch: dict[str, Any] | None = None,
    cluster: int = 1,
    warpgroups: int | None = None,
) -> Operands:
    """Calls `body(grid index, inputs, outputs, scratch)`.

    An output that is given as an array is updated in place.
    A cluster's blocks lie along the axis "block", and a block's warpgroups along "warpgroup".
    """

    updated = {name: jax.new_ref(v) for name, v in outputs.items() if isinstance(v, Array)}
    fresh = {name: type_ for name, type_ in outputs.items() if name not in updated}

    def named(*refs: Any, **scratch_refs: Any) -> None:
        input_refs = dict(zip(inputs, refs, strict=False))
        output_refs = dict(zip([*updated, *fresh], refs[len(inputs) :], strict=True))
        body(lax.axis_index("grid"), input_refs, output_refs, scratch_refs)

    named.__name__ = f"jaxloss_{body.__name__}"
    call = plgpu.kernel(
        named,
        out_type=list(fresh.values()),
        scratch_types=scratch or {},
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
    found = dict(zip(fresh, call(*inputs.values(), *updated.values()), strict=True))
    # Without the barrier, XLA may point such an output at a slice that the kernel never writes.
    return found | {k: lax.optimization_barrier(jax.freeze(ref)) for k, ref in updated.items()}


def filled(shape: tuple[int, ...], value: float, layout: Any, dtype: Any = jnp.float32) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, dtype), layout)
