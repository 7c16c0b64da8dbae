"""For narrow features: logits, slopes and a gradient in one kernel, as in flash attention."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._job import Operands
from jaxloss._kernels.geometry import ceil_div
from jaxloss._kernels.intrinsics import accumulate
from jaxloss._kernels.launch import Refs, launch
from jaxloss._kernels.linear import epilogue
from jaxloss._kernels.linear.tiles import TILE, no_sums, swizzled, turned, window

MAX_DEPTH = 256  # Up to here a warpgroup's registers hold a whole row of the gradient.
_ENOUGH_BLOCKS = 1024  # Several waves over the GPU, so that the last one counts for little.


def sweep(inputs: Operands, *, by_class: bool, wanted: frozenset[str]) -> Operands:
    """`slopes(rows @ columns.T) @ columns`, and by class also the sums of terms and slopes.

    With classes as the rows this is the kernel's gradient; with examples, the features'.
    """
    rows, columns = ("kernel", "features") if by_class else ("features", "kernel")
    gradient, (depth, classes) = rows in wanted, inputs["kernel"].shape
    tiles = {"features": len(inputs["features"]) // TILE, "kernel": classes // TILE}
    # As many warpgroups as have registers for the gradient, and stages as fit beside them.
    team, stages = (3, 8) if depth <= 128 else (2, 4)
    row_blocks = ceil_div(tiles[rows], team)
    share = max(ceil_div(tiles[columns], ceil_div(_ENOUGH_BLOCKS, row_blocks)), 8)
    splits = ceil_div(tiles[columns], share)

    def narrow_linear(index: Array, refs: Refs, outputs: Refs, scratch: Refs) -> None:
        split, member = lax.div(index, row_blocks), lax.axis_index("warpgroup")
        # Spare warpgroups of the last block repeat its last tile.
        row_tile = jnp.minimum(lax.rem(index, row_blocks) * team + member, tiles[rows] - 1)
        first = split * share
        steps = jnp.minimum(share, tiles[columns] - first)

        def fetch(step: Any) -> None:
            stage = step & (stages - 1)
            source = window(refs, columns, first + step, TILE)
            plgpu.copy_gmem_to_smem(source, scratch["columns"].at[stage], scratch["full"].at[stage])

        def recycle(step: Array) -> None:
            """Frees the last step's stage, and refills the one that all left before that."""

            @pl.when((step >= 1) & (step - 1 + stages < steps))
            def _() -> None:
                plgpu.barrier_arrive(scratch["free"].at[(step - 1) & (stages - 1)])

            @pl.when((member == 0) & (step >= 2) & (step - 2 + stages < steps))
            def _() -> None:
                plgpu.barrier_wait(scratch["free"].at[(step - 2) & (stages - 1)])
                fetch(step - 2 + stages)

        own_rows, own_barrier = scratch["rows"].at[member], scratch["rows_full"].at[member]
        plgpu.copy_gmem_to_smem(window(refs, rows, row_tile, TILE), own_rows, own_barrier)
        pl.loop(0, jnp.where(member == 0, jnp.minimum(stages, steps), 0))(fetch)
        plgpu.barrier_wait(own_barrier)

        # Warpgroups take turns on the tensor cores, so that one multiplies while the others
        # take exponentials. Left alone they fall into step.
        def take_turn() -> None:
            plgpu.barrier_wait(scratch["turn"].at[member])

        def pass_turn() -> None:
            plgpu.barrier_arrive(scratch["turn"].at[lax.rem(member + 1, team)])

        def visit_columns(accumulator: Any = None) -> None:
            def step(step: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
                stage = step & (stages - 1)
                tile = scratch["columns"].at[stage]
                finish = epilogue.prepare(refs, row_tile, first + step, by_class)
                plgpu.barrier_wait(scratch["full"].at[stage])

                def multiply(products: Any) -> Array:
                    plgpu.wgmma(products, turned(own_rows, by_class), turned(tile, by_class))
                    pass_turn()
                    return products[...]

                products = pl.run_scoped(multiply, plgpu.ACC((TILE, TILE), jnp.float32))
                recycle(step)  # Waiting for the products also ended the last step's matmul.
                terms, slope_sums, slopes = finish(products)
                take_turn()
                if gradient:
                    accumulate(accumulator, slopes, turned(tile, not by_class))
                return (sums[0] + terms, sums[1] + slope_sums) if by_class else sums

            pl.when(member == team - 1)(pass_turn)
            take_turn()
            sums = lax.fori_loop(0, steps, step, (no_sums(), no_sums()))
            pl.when(member < team - 1)(pass_turn)
            own = pl.ds(row_tile * TILE, TILE)
            for name, values in zip(("term_sums", "slope_sums"), sums, strict=True):
                if name in outputs:  # Otherwise the compiler drops the sum too.
                    outputs[name][split, own] = values
            if gradient:
                outputs["gradient"][split, own] = accumulator[...]

        if gradient:
            pl.run_scoped(visit_columns, plgpu.ACC((TILE, depth), jnp.float32))
        else:
            visit_columns()

    count = tiles[rows] * TILE
    sums = ["term_sums", *["slope_sums"] * ("bias" in wanted)] if by_class else []
    types = dict.fromkeys(sums, jax.ShapeDtypeStruct((splits, count), jnp.float32))
    if gradient:
        types["gradient"] = jax.ShapeDtypeStruct((splits, count, depth), jnp.float32)
    tile_shapes = {"features": (TILE, depth), "kernel": (depth, TILE)}
    scratch = {
        "rows": swizzled(team, *tile_shapes[rows]),
        "columns": swizzled(stages, *tile_shapes[columns]),
        "turn": plgpu.Barrier(num_barriers=team),
        "rows_full": plgpu.Barrier(num_barriers=team),
        "full": plgpu.Barrier(num_barriers=stages),
        "free": plgpu.Barrier(num_arrivals=team, num_barriers=stages),
    }
    found = launch(
        narrow_linear, inputs, types, grid=splits * row_blocks, scratch=scratch, warpgroups=team
    )
    return {name: parts.sum(0) for name, parts in found.items()}
