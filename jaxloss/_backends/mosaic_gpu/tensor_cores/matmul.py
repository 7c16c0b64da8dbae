"""The one pipelined matmul. Its callers say what becomes of each tile of the product.

Each multiprocessor runs one block from start to end, on tiles of 128 × 256. One warpgroup
fetches, and two multiply. Two blocks make a cluster, and fetch their common factor once.
Sizes may be arrays, so that masked examples cost nothing.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.mosaic_gpu.intrinsics import add_to_global, synchronise_warpgroup
from jaxloss._backends.mosaic_gpu.launch import Refs
from jaxloss._backends.mosaic_gpu.tensor_cores.tiles import TILE, swizzled, turned

ROWS, COLUMNS = 2 * TILE, 4 * TILE
_STAGES = 4
_BAND = 2048  # Tiles run over this many rows before the next column, to stay in the L2 cache.


@dataclasses.dataclass(frozen=True)
class Matmul:
    """`left @ right`, for the inputs of these names."""

    left: str
    right: str
    # Whether each is stored with the contracted axis first.
    left_is_deep: bool
    right_is_deep: bool
    # Whether a cluster's two blocks lie above each other, or side by side.
    stacked: bool
    clusters: int

    def launch_options(self, result: Any) -> dict[str, Any]:
        right = (TILE, COLUMNS) if self.right_is_deep else (COLUMNS, TILE)
        scratch = {
            "left": swizzled(_STAGES, 2, TILE, TILE),
            "right": swizzled(_STAGES, *right),
            "outgoing": swizzled(2, 2, TILE, piece_width(result), dtype=result),
            "full": plgpu.Barrier(num_arrivals=3, num_barriers=_STAGES),
            "free": plgpu.ClusterBarrier(
                collective_axes=("block",), num_barriers=_STAGES, num_arrivals=2
            ),
        }
        return {"grid": self.clusters, "cluster": 2, "warpgroups": 3, "scratch": scratch}

    def run(
        self,
        index: Array,
        refs: Refs,
        scratch: Refs,
        sizes: tuple[Any, Any, Any],
        begin: Callable[[Array, Array, Array], Callable[[Array], None]],
        splits: Any = 1,
    ) -> None:
        """Multiplies at least `sizes` rows, columns and depth, the depth in `splits` parts.

        `begin(row, column, split)` is called before each product of 64 × 256 that starts at
        `(row, column)`. The function that it returns gets the product.
        """
        member, block = lax.axis_index("warpgroup"), lax.axis_index("block")
        height, width = (2 * ROWS, COLUMNS) if self.stacked else (ROWS, 2 * COLUMNS)
        rows, columns, depth = map(_parts, sizes, (height, width, TILE))
        share, band = _parts(depth, splits), _BAND // height
        turns = _parts(rows * columns * splits - index, self.clusters)

        def place(turn: Array) -> tuple[Array, Array, Array, Array]:
            split, tile = _divmod(index + turn * self.clusters, rows * columns)
            bands, tile = _divmod(tile, band * columns)
            column, row = _divmod(tile, jnp.minimum(band, rows - bands * band))
            row = (bands * band + row) * height + (block * ROWS if self.stacked else 0)
            column = column * width + (0 if self.stacked else block * COLUMNS)
            return row, column, split, jnp.maximum(jnp.minimum(share, depth - split * share), 0)

        def fetch(turn: Array, done: Array) -> Array:
            row, column, split, steps = place(turn)

            @pl.loop(0, steps)
            def _(step: Array) -> None:
                stage, deep = (
                    (done + step) & (_STAGES - 1),
                    pl.ds((split * share + step) * TILE, TILE),
                )
                pl.when(done + step >= _STAGES)(
                    lambda: plgpu.barrier_wait(scratch["free"].at[stage])
                )

                def copy(name: str, part: Any, is_deep: bool, to: Any, is_common: bool) -> None:
                    source = refs[name].at[deep, part] if is_deep else refs[name].at[part, deep]
                    axes = "block" if is_common else None
                    plgpu.copy_gmem_to_smem(
                        source, to, scratch["full"].at[stage], collective_axes=axes
                    )

                for half in range(2):
                    part, to = pl.ds(row + half * TILE, TILE), scratch["left"].at[stage, half]
                    copy(self.left, part, self.left_is_deep, to, not self.stacked)
                part, to = pl.ds(column, COLUMNS), scratch["right"].at[stage]
                copy(self.right, part, self.right_is_deep, to, self.stacked)

            return done + steps

        def release(step: Array) -> None:
            synchronise_warpgroup()
            plgpu.barrier_arrive(scratch["free"].at[step & (_STAGES - 1)])

        def multiply(turn: Array, done: Array) -> Array:
            row, column, split, steps = place(turn)
            finish = begin(row + member * TILE, column, split)

            def accumulate(product: Any) -> Array:
                @pl.loop(0, steps)
                def _(step: Array) -> None:
                    stage = (done + step) & (_STAGES - 1)
                    plgpu.barrier_wait(scratch["full"].at[stage])
                    left = turned(scratch["left"].at[stage, member], self.left_is_deep)
                    plgpu.wgmma(
                        product, left, turned(scratch["right"].at[stage], not self.right_is_deep)
                    )
                    plgpu.wgmma_wait(1)
                    pl.when(step > 0)(lambda: release(done + step - 1))

                return product[...]

            product = pl.run_scoped(accumulate, plgpu.ACC((TILE, COLUMNS), jnp.float32))
            pl.when(steps > 0)(lambda: release(done + steps - 1))
            finish(product)
            return done + steps

        def fetching() -> None:
            plgpu.set_max_registers(40, action="decrease")
            done = lax.fori_loop(0, turns, fetch, jnp.int32(0))

            # No block may exit while the other can still signal it.
            @pl.loop(jnp.maximum(done - _STAGES, 0), done)
            def _(step: Array) -> None:
                plgpu.barrier_wait(scratch["free"].at[step & (_STAGES - 1)])

        def multiplying() -> None:
            plgpu.set_max_registers(232, action="increase")
            lax.fori_loop(0, turns, multiply, jnp.int32(0))
            plgpu.wait_smem_to_gmem(0)

        lax.cond(member == 2, fetching, multiplying)


def piece_width(dtype: Any) -> int:
    return 128 // jnp.dtype(dtype).itemsize


def send(scratch: Refs, turn: int, piece: Array, to: Any, adds: bool = False) -> None:
    """Stores 64 rows of `piece_width` through a warpgroup's two buffers, which take turns."""
    staging = scratch["outgoing"].at[lax.axis_index("warpgroup"), turn % 2]
    plgpu.wait_smem_to_gmem(1, wait_read_only=True)
    staging[...] = piece.astype(staging.dtype)
    plgpu.commit_smem()
    (add_to_global if adds else plgpu.copy_smem_to_gmem)(staging, to)


def _parts(size: Any, part: Any) -> Array:
    return lax.div(jnp.int32(size + part - 1), part)


def _divmod(a: Array, b: Array) -> tuple[Array, Array]:
    return lax.div(a, b), lax.rem(a, b)
