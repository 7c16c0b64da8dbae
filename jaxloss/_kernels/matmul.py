"""The two tensor-core kernels of the last layer. Neither writes a logit to memory.

A block is one warpgroup. Several blocks share a multiprocessor, so the matmul of one
overlaps with the exponentials of another.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._job import Operands
from jaxloss._kernels import epilogue
from jaxloss._kernels.epilogue import ROW_LAYOUT, TILE
from jaxloss._kernels.geometry import ceil_div
from jaxloss._kernels.intrinsics import accumulate
from jaxloss._kernels.launch import Refs, filled, launch

BLOCK = 2 * TILE
_STAGES = 3
_FUSED_STAGES = 6
_TEAM = 3  # Warpgroups in a block. More would leave each too few registers.
_ENOUGH_BLOCKS = 1024  # Several waves on 132 multiprocessors, so that the last one is small.
_TILES_A_BLOCK = 4  # Blocks that run together then share their rows of the kernel in L2.


def fused(inputs: Operands, *, by_class: bool, gradient: bool) -> Operands:
    """For narrow features: `slopes(rows @ columns.T) @ columns`, as in flash attention.

    With classes as the rows this is the kernel's gradient; with examples, the features'.
    """
    rows, columns = ("kernel", "features") if by_class else ("features", "kernel")
    depth = len(inputs["kernel"])
    tiles = {"features": len(inputs["features"]) // TILE, "kernel": len(inputs["bias"]) // TILE}
    team = _TEAM if depth <= 128 else 2
    row_blocks = ceil_div(tiles[rows], team)
    share = max(ceil_div(tiles[columns], ceil_div(_ENOUGH_BLOCKS, row_blocks)), 8)
    splits = ceil_div(tiles[columns], share)
    stages = _FUSED_STAGES if depth <= 128 else 4

    def fused_linear(index: Array, refs: Refs, outputs: Refs, scratch: Refs) -> None:
        split, member = lax.div(index, row_blocks), lax.axis_index("warpgroup")
        # Spare warpgroups of the last block repeat its last tile.
        row_tile = jnp.minimum(lax.rem(index, row_blocks) * team + member, tiles[rows] - 1)
        first = split * share
        steps = jnp.minimum(share, tiles[columns] - first)

        def fetch(step: Any) -> None:
            stage = lax.rem(step, stages)
            source = _window(refs, columns, first + step, TILE)
            plgpu.copy_gmem_to_smem(source, scratch["columns"].at[stage], scratch["full"].at[stage])

        def recycle(step: Array) -> None:
            """Frees the last step's stage, and refills the one that all left before that."""

            @pl.when((step >= 1) & (step - 1 + stages < steps))
            def _() -> None:
                plgpu.barrier_arrive(scratch["free"].at[lax.rem(step - 1, stages)])

            @pl.when((member == 0) & (step >= 2) & (step - 2 + stages < steps))
            def _() -> None:
                plgpu.barrier_wait(scratch["free"].at[lax.rem(step - 2, stages)])
                fetch(step - 2 + stages)

        own_rows, own_barrier = scratch["rows"].at[member], scratch["rows_full"].at[member]
        plgpu.copy_gmem_to_smem(_window(refs, rows, row_tile, TILE), own_rows, own_barrier)
        pl.loop(0, jnp.where(member == 0, jnp.minimum(stages, steps), 0))(fetch)
        plgpu.barrier_wait(own_barrier)

        def sweep(accumulator: Any = None) -> None:
            def step(step: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
                stage = lax.rem(step, stages)
                tile = scratch["columns"].at[stage]
                finish = epilogue.prepare(refs, row_tile, first + step, by_class)
                plgpu.barrier_wait(scratch["full"].at[stage])

                def multiply(products: Any) -> Array:
                    plgpu.wgmma(products, _turned(own_rows, by_class), _turned(tile, by_class))
                    return products[...]

                products = pl.run_scoped(multiply, plgpu.ACC((TILE, TILE), jnp.float32))
                recycle(step)  # Waiting for the products also ended the last step's matmul.
                terms, slope_sums, slopes = finish(products)
                if gradient:
                    accumulate(accumulator, slopes, _turned(tile, not by_class))
                return (sums[0] + terms, sums[1] + slope_sums) if by_class else sums

            sums = lax.fori_loop(0, steps, step, _no_sums())
            if by_class:
                _store_sums(outputs, split, row_tile, sums)
            if gradient:
                outputs["gradient"][split, pl.ds(row_tile * TILE, TILE)] = accumulator[...]

        pl.run_scoped(sweep, *[plgpu.ACC((TILE, depth), jnp.float32)] * gradient)

    count = tiles[rows] * TILE
    types = _sum_types(splits, count) if by_class else {}
    if gradient:
        types["gradient"] = jax.ShapeDtypeStruct((splits, count, depth), jnp.float32)
    tile_shapes = {"features": (TILE, depth), "kernel": (depth, TILE)}
    scratch = {
        "rows": _swizzled(team, *tile_shapes[rows]),
        "columns": _swizzled(stages, *tile_shapes[columns]),
        "rows_full": plgpu.Barrier(num_barriers=team),
        "full": plgpu.Barrier(num_barriers=stages),
        "free": plgpu.Barrier(num_arrivals=team, num_barriers=stages),
    }
    found = launch(fused_linear, inputs, types, grid=splits * row_blocks, scratch=scratch, warpgroups=team)
    return {name: parts.sum(0) for name, parts in found.items()}


def slopes(inputs: Operands, *, store: bool) -> Operands:
    """For wide features: the slopes of a chunk's logits, `[classes, examples]`, in bfloat16."""
    (depth, classes), examples = inputs["kernel"].shape, len(inputs["features"])
    column_blocks, depth_steps = examples // BLOCK, depth // TILE
    splits = ceil_div(column_blocks, _TILES_A_BLOCK)

    def linear_slopes(index: Array, refs: Refs, outputs: Refs, scratch: Refs) -> None:
        row_block, split = lax.div(index, splits), lax.rem(index, splits)
        first = split * _TILES_A_BLOCK
        count = jnp.minimum(_TILES_A_BLOCK, column_blocks - first)

        def fetch(step: Any) -> None:
            @pl.when(step < count * depth_steps)
            def _() -> None:
                stage, deep = lax.rem(step, _STAGES), pl.ds(lax.rem(step, depth_steps) * TILE, TILE)
                column_block = first + lax.div(step, depth_steps)
                for name, block in (("kernel", row_block), ("features", column_block)):
                    source = _window(refs, name, block, BLOCK, deep)
                    plgpu.copy_gmem_to_smem(source, scratch[name].at[stage], scratch["full"].at[stage])

        def multiply(turn: Array, products: Any) -> Array:
            @pl.loop(0, depth_steps)
            def _(deep: Array) -> None:
                step = turn * depth_steps + deep
                stage = lax.rem(step, _STAGES)
                plgpu.barrier_wait(scratch["full"].at[stage])
                factors = (_turned(scratch[name].at[stage]) for name in ("kernel", "features"))
                plgpu.wgmma(products, *factors)
                plgpu.wgmma_wait(1)
                fetch(step + _STAGES - 1)

            return products[...]

        def column_block(turn: Array, sums: list) -> list:
            def prepare(quarter: int) -> tuple:
                tiles = 2 * row_block + quarter // 2, 2 * (first + turn) + quarter % 2
                return tiles, epilogue.prepare(refs, *tiles, by_class=True)

            upcoming, sums = prepare(0), list(sums)
            accumulator = plgpu.ACC((BLOCK, BLOCK), jnp.float32)
            products = pl.run_scoped(lambda products: multiply(turn, products), accumulator)
            for quarter, (i, j) in enumerate(np.ndindex(2, 2)):
                tiles, finish = upcoming
                if quarter < 3:
                    upcoming = prepare(quarter + 1)
                terms, slope_sums, slopes = finish(products[i * TILE : (i + 1) * TILE, j * TILE : (j + 1) * TILE])
                sums[i] = (sums[i][0] + terms, sums[i][1] + slope_sums)
                if store:
                    window = tuple(pl.ds(tile * TILE, TILE) for tile in tiles)
                    _send(slopes, scratch["outgoing"].at[j], outputs["slopes"].at[window])
            return sums

        for step in range(_STAGES - 1):
            fetch(step)
        for i, sums in enumerate(lax.fori_loop(0, count, column_block, [_no_sums()] * 2)):
            _store_sums(outputs, split, 2 * row_block + i, sums)
        if store:
            plgpu.wait_smem_to_gmem(0)

    types = _sum_types(splits, classes)
    scratch = {"kernel": _swizzled(_STAGES, TILE, BLOCK), "features": _swizzled(_STAGES, BLOCK, TILE)}
    scratch["full"] = plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES)
    if store:
        types["slopes"] = jax.ShapeDtypeStruct((classes, examples), jnp.bfloat16)
        scratch["outgoing"] = _swizzled(2, TILE, TILE)
    grid = classes // BLOCK * splits
    found = launch(linear_slopes, inputs, types, grid=grid, scratch=scratch, auto_barriers=True)
    return {name: value if name == "slopes" else value.sum(0) for name, value in found.items()}


def _window(refs: Refs, name: str, index: Any, size: int, deep: Any = slice(None)) -> Any:
    """Some examples of the features, or some classes of the kernel."""
    part = pl.ds(index * size, size)
    return refs[name].at[part, deep] if name == "features" else refs[name].at[deep, part]


def _turned(ref: Any, turn: bool = True) -> Any:
    return ref.transpose((1, 0)) if turn else ref


def _send(tile: Array, staging: Any, destination: Any) -> None:
    """Stores through one of two staging buffers, which are used in turn."""
    plgpu.wait_smem_to_gmem(1, wait_read_only=True)
    staging[...] = tile
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staging, destination)


def _swizzled(*shape: int) -> Any:
    transforms = (plgpu.TilingTransform((8, TILE)), plgpu.SwizzleTransform(128))
    return plgpu.SMEM(shape, jnp.bfloat16, transforms=transforms)


def _no_sums() -> tuple[Array, Array]:
    return filled((TILE,), 0.0, ROW_LAYOUT), filled((TILE,), 0.0, ROW_LAYOUT)


def _sum_types(splits: int, classes: int) -> dict[str, jax.ShapeDtypeStruct]:
    return dict.fromkeys(("term_sums", "slope_sums"), jax.ShapeDtypeStruct((splits, classes), jnp.float32))


def _store_sums(outputs: Refs, split: Array, row_tile: Array, sums: tuple[Array, Array]) -> None:
    for name, values in zip(("term_sums", "slope_sums"), sums, strict=True):
        outputs[name][split, pl.ds(row_tile * TILE, TILE)] = values
