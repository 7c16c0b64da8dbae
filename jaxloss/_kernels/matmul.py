"""The two tensor-core kernels of the last layer. Neither writes a logit to memory.

A block is one warpgroup. Several blocks share a multiprocessor, so the matmul of one
overlaps with the exponentials of another.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._job import Operands
from jaxloss._kernels import epilogue
from jaxloss._kernels.epilogue import ROW_LAYOUT, TILE
from jaxloss._kernels.geometry import ceil_div
from jaxloss._kernels.launch import Refs, filled, launch

BLOCK = 2 * TILE
_STAGES = 3
_ENOUGH_BLOCKS = 2048  # Several waves on 132 multiprocessors, so that the last one is small.
_TILES_A_BLOCK = 4  # Blocks that run together then share their rows of the kernel in L2.


def fused(inputs: Operands, *, by_class: bool, gradient: bool) -> Operands:
    """For narrow features: `slopes(rows @ columns.T) @ columns`, as in flash attention.

    With classes as the rows this is the kernel's gradient; with examples, the features'.
    """
    rows, columns = ("kernel", "features") if by_class else ("features", "kernel")
    count, depth = inputs[rows].shape
    row_tiles, column_tiles = count // TILE, len(inputs[columns]) // TILE
    share = max(ceil_div(column_tiles, ceil_div(_ENOUGH_BLOCKS, row_tiles)), min(column_tiles, 8))
    splits = ceil_div(column_tiles, share)

    def fused_linear(index: Array, refs: Refs, outputs: Refs, scratch: Refs) -> None:
        split, row_tile = lax.div(index, row_tiles), lax.rem(index, row_tiles)
        first, own = split * share, pl.ds(row_tile * TILE, TILE)
        steps = jnp.minimum(share, column_tiles - first)

        def fetch(step: Any) -> None:
            @pl.when(step < steps)
            def _() -> None:
                stage = lax.rem(step, _STAGES)
                source = refs[columns].at[pl.ds((first + step) * TILE, TILE)]
                plgpu.copy_gmem_to_smem(source, scratch["columns"].at[stage], scratch["full"].at[stage])

        plgpu.copy_gmem_to_smem(refs[rows].at[own], scratch["rows"], scratch["rows_full"])
        for step in range(_STAGES - 1):
            fetch(step)
        plgpu.barrier_wait(scratch["rows_full"])

        def sweep(accumulator: Any = None) -> None:
            def step(step: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
                stage = lax.rem(step, _STAGES)
                tile = scratch["columns"].at[stage]
                finish = epilogue.prepare(refs, row_tile, first + step, by_class)
                plgpu.barrier_wait(scratch["full"].at[stage])

                def multiply(products: Any) -> Array:
                    plgpu.wgmma(products, scratch["rows"], tile.transpose((1, 0)))
                    return products[...]

                products = pl.run_scoped(multiply, plgpu.ACC((TILE, TILE), jnp.float32))
                # Waiting for the products also ended the last step's use of its stage.
                fetch(step + _STAGES - 1)
                terms, slope_sums, slopes = finish(products)
                if gradient:
                    plgpu.wgmma(accumulator, slopes, tile)
                return (sums[0] + terms, sums[1] + slope_sums) if by_class else sums

            sums = lax.fori_loop(0, steps, step, _no_sums())
            if by_class:
                _store_sums(outputs, split, row_tile, sums)
            if gradient:
                outputs["gradient"][split, own] = accumulator[...]

        pl.run_scoped(sweep, *[plgpu.ACC((TILE, depth), jnp.float32)] * gradient)

    types = _sum_types(splits, count) if by_class else {}
    if gradient:
        types["gradient"] = jax.ShapeDtypeStruct((splits, count, depth), jnp.float32)
    scratch = {
        "rows": _swizzled(TILE, depth),
        "columns": _swizzled(_STAGES, TILE, depth),
        "rows_full": plgpu.Barrier(),
        "full": plgpu.Barrier(num_barriers=_STAGES),
    }
    found = launch(fused_linear, inputs, types, grid=splits * row_tiles, scratch=scratch, auto_barriers=True)
    return {name: parts.sum(0) for name, parts in found.items()}


def slopes(inputs: Operands, *, store: bool) -> Operands:
    """For wide features: the slopes of a chunk's logits, `[classes, examples]`, in bfloat16."""
    (classes, depth), examples = inputs["kernel"].shape, len(inputs["features"])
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
                    source = refs[name].at[pl.ds(block * BLOCK, BLOCK), deep]
                    plgpu.copy_gmem_to_smem(source, scratch[name].at[stage], scratch["full"].at[stage])

        def multiply(turn: Array, products: Any) -> Array:
            @pl.loop(0, depth_steps)
            def _(deep: Array) -> None:
                step = turn * depth_steps + deep
                stage = lax.rem(step, _STAGES)
                plgpu.barrier_wait(scratch["full"].at[stage])
                columns = scratch["features"].at[stage].transpose((1, 0))
                plgpu.wgmma(products, scratch["kernel"].at[stage], columns)
                plgpu.wgmma_wait(1)
                fetch(step + _STAGES - 1)

            return products[...]

        def column_block(turn: Array, sums: list) -> list:
            accumulator = plgpu.ACC((BLOCK, BLOCK), jnp.float32)
            products = pl.run_scoped(lambda products: multiply(turn, products), accumulator)
            sums = list(sums)
            for i in range(2):
                for j in range(2):
                    row_tile, column_tile = 2 * row_block + i, 2 * (first + turn) + j
                    finish = epilogue.prepare(refs, row_tile, column_tile, by_class=True)
                    quarter = products[i * TILE : (i + 1) * TILE, j * TILE : (j + 1) * TILE]
                    terms, slope_sums, slopes = finish(quarter)
                    sums[i] = (sums[i][0] + terms, sums[i][1] + slope_sums)
                    if store:
                        window = pl.ds(row_tile * TILE, TILE), pl.ds(column_tile * TILE, TILE)
                        _send(slopes, scratch["outgoing"].at[j], outputs["slopes"].at[window])
            return sums

        for step in range(_STAGES - 1):
            fetch(step)
        for i, sums in enumerate(lax.fori_loop(0, count, column_block, [_no_sums()] * 2)):
            _store_sums(outputs, split, 2 * row_block + i, sums)
        if store:
            plgpu.wait_smem_to_gmem(0)

    types = _sum_types(splits, classes)
    scratch = {name: _swizzled(_STAGES, BLOCK, TILE) for name in ("kernel", "features")}
    scratch["full"] = plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES)
    if store:
        types["slopes"] = jax.ShapeDtypeStruct((classes, examples), jnp.bfloat16)
        scratch["outgoing"] = _swizzled(2, TILE, TILE)
    grid = classes // BLOCK * splits
    found = launch(linear_slopes, inputs, types, grid=grid, scratch=scratch, auto_barriers=True)
    return {name: value if name == "slopes" else value.sum(0) for name, value in found.items()}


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
