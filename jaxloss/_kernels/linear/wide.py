"""For wide features: a matmul whose epilogue writes the logits' slopes, in bfloat16.

Each multiprocessor runs one block from start to end. Its two warpgroups take alternate
tiles from one pipeline, so one multiplies while the other takes exponentials.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss import _hardware
from jaxloss._job import Operands
from jaxloss._kernels.intrinsics import synchronise_warpgroup
from jaxloss._kernels.launch import Refs, launch
from jaxloss._kernels.linear import epilogue
from jaxloss._kernels.linear.tiles import BLOCK, TILE, no_sums, swizzled, turned, window

_STAGES = 6


def slopes(inputs: Operands, wanted: frozenset[str]) -> Operands:
    """The sums of the terms and, as wanted, the slopes `[classes, examples]` and their sums."""
    (depth, classes), examples = inputs["kernel"].shape, len(inputs["features"])
    rows, columns, depth_steps = classes // BLOCK, examples // BLOCK, depth // TILE
    grid = min(_hardware.multiprocessors(), rows * columns)

    def wide_linear(index: Array, refs: Refs, outputs: Refs, scratch: Refs) -> None:
        member = lax.axis_index("warpgroup")
        turns = lax.div(rows * columns - index + grid - 1, grid)

        def place(turn: Any) -> tuple[Array, Array]:
            """The shorter side runs fastest, so that it stays in the L2 cache."""
            tile = index + turn * grid
            if columns <= rows:
                return lax.div(tile, columns), lax.rem(tile, columns)
            return lax.rem(tile, rows), lax.div(tile, rows)

        def fetch(step: Array) -> None:
            turn, stage = lax.div(step, depth_steps), lax.rem(step, _STAGES)

            @pl.when(turn < turns)
            def _() -> None:
                deep = pl.ds((step - turn * depth_steps) * TILE, TILE)
                # Each warpgroup has its own barriers, because it must see every phase.
                full = scratch["full"].at[(turn & 1) * _STAGES + stage]
                for name, block in zip(("kernel", "features"), place(turn), strict=True):
                    source = window(refs, name, block, BLOCK, deep)
                    plgpu.copy_gmem_to_smem(source, scratch[name].at[stage], full)

        def multiply(turn: Array, products: Any) -> Array:
            first = turn * depth_steps

            @pl.loop(first, first + depth_steps)
            def _(step: Array) -> None:
                stage = lax.rem(step, _STAGES)
                plgpu.barrier_wait(scratch["full"].at[member * _STAGES + stage])
                factors = (turned(scratch[name].at[stage]) for name in ("kernel", "features"))
                plgpu.wgmma(products, *factors)
                plgpu.wgmma_wait(1)
                synchronise_warpgroup()
                pl.when(step > first)(lambda: fetch(step - 1 + _STAGES))

            result = products[...]
            synchronise_warpgroup()
            fetch(first + depth_steps - 1 + _STAGES)
            return result

        def take_turn(own_turn: Array, term_sums: Array) -> Array:
            turn = 2 * own_turn + member
            row, column = place(turn)

            def prepare(i: int, j: int) -> Any:
                return epilogue.prepare(refs, 2 * row + i, 2 * column + j, by_class=True)

            quarters = list(np.ndindex(2, 2))
            upcoming = prepare(*quarters[0])
            accumulator = plgpu.ACC((BLOCK, BLOCK), jnp.float32)
            products = pl.run_scoped(lambda products: multiply(turn, products), accumulator)
            slope_sums = [no_sums()] * 2
            for (i, j), following in zip(quarters, [*quarters[1:], None], strict=True):
                finish, upcoming = upcoming, following and prepare(*following)
                found = finish(products[i * TILE : (i + 1) * TILE, j * TILE : (j + 1) * TILE])
                term_sums += found[0]
                slope_sums[i] += found[1]
                own = pl.ds((2 * row + i) * TILE, TILE)
                if "slopes" in outputs:
                    destination = outputs["slopes"].at[own, pl.ds((2 * column + j) * TILE, TILE)]
                    _send(found[2], scratch["outgoing"].at[member, j], destination)
                if "slope_sums" in outputs and j == 1:
                    outputs["slope_sums"][column, own] = slope_sums[i]
            return term_sums

        pl.loop(0, jnp.where(member == 0, _STAGES, 0))(fetch)
        own_turns = lax.div(turns + 1 - member, 2)
        outputs["term_sums"][2 * index + member] = lax.fori_loop(0, own_turns, take_turn, no_sums())
        if "slopes" in outputs:
            plgpu.wait_smem_to_gmem(0)

    types = {"term_sums": jax.ShapeDtypeStruct((2 * grid, TILE), jnp.float32)}
    scratch = {
        "kernel": swizzled(_STAGES, TILE, BLOCK),
        "features": swizzled(_STAGES, BLOCK, TILE),
        "full": plgpu.Barrier(num_arrivals=2, num_barriers=2 * _STAGES),
    }
    if "bias" in wanted:
        types["slope_sums"] = jax.ShapeDtypeStruct((columns, classes), jnp.float32)
    if wanted - {"bias"}:
        types["slopes"] = jax.ShapeDtypeStruct((classes, examples), jnp.bfloat16)
        scratch["outgoing"] = swizzled(2, 2, TILE, TILE)
    found = launch(wide_linear, inputs, types, grid=grid, scratch=scratch, warpgroups=2)
    return {name: value if name == "slopes" else value.sum(0) for name, value in found.items()}


def _send(tile: Array, staging: Any, destination: Any) -> None:
    """Stores through one of two staging buffers, which are used in turn."""
    plgpu.wait_smem_to_gmem(1, wait_read_only=True)
    staging[...] = tile
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staging, destination)
