"""Launches a kernel whose inputs, outputs and scratch are named."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._job import Operands

Refs = dict[str, Any]


def launch(
    body: Callable[[Array, Refs, Refs, Refs], None],
    inputs: Operands,
    outputs: dict[str, jax.ShapeDtypeStruct],
    *,
    grid: int,
    scratch: dict[str, Any] | None = None,
    cluster: int = 1,
    warpgroups: int | None = None,
) -> Operands:
    """Calls `body(grid index, inputs, outputs, scratch)`.

    A cluster's blocks lie along the axis "block", and a block's warpgroups along "warpgroup".
    """

    def kernel(*refs: Any, **scratch_refs: Any) -> None:
        input_refs = dict(zip(inputs, refs[: len(inputs)], strict=True))
        output_refs = dict(zip(outputs, refs[len(inputs) :], strict=True))
        body(lax.axis_index("grid"), input_refs, output_refs, scratch_refs)

    kernel.__name__ = f"jaxloss_{body.__name__}"
    call = plgpu.kernel(
        kernel,
        out_type=list(outputs.values()),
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
    # Mosaic has no 64-bit arithmetic for Python's constants to default to.
    with jax.enable_x64(False):
        return dict(zip(outputs, call(*inputs.values()), strict=True))


def filled(shape: tuple[int, ...], value: float, layout: Any, dtype: Any = jnp.float32) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, dtype), layout)
