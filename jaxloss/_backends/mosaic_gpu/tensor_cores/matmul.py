"""The one pipelined matmul. Its callers say what becomes of each tile of the product.

Each multiprocessor runs one block from start to end, on tiles of 128 × 256. One warpgroup
fetches, and two multiply. Two blocks make a cluster, and fetch their common factor once.
Sizes may be arrays, so that masked examples cost nothing.

The warpgroups do not take turns to hide each other's epilogue. That needs smaller tiles, which
move more data, and an H100 at its power limit loses as much by it as it gains.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.head.plan import WIDE_DEPTH, WIDE_TILE
from jaxloss._backends.mosaic_gpu.intrinsics import synchronise_warpgroup
from jaxloss._backends.mosaic_gpu.tensor_cores.tiles import TILE, swizzled, transposed

ROWS, COLUMNS = WIDE_DEPTH, WIDE_TILE
_FETCHED_BYTES = 192 * 1024  # Of shared memory.
_BAND = 2048  # Tiles run over this many rows before the next column, to stay in the L2 cache.


class Scratch(NamedTuple):
    left: Any
    right: Any
    outgoing: Any
    full: Any
    free: Any


@dataclasses.dataclass(frozen=True)
class Matmul:
    """`left @ right`. Two `products` get half of a tile each, and one sums all its factors'."""

    transpose_lhs: bool
    transpose_rhs: bool
    # Whether a cluster's two blocks lie above each other, or side by side.
    stacked: bool
    clusters: int
    products: int = 1

    @property
    def columns(self) -> int:
        return COLUMNS // self.products

    @property
    def _stages(self) -> int:
        return _FETCHED_BYTES // (2 * TILE * (ROWS + self.columns))

    def launch_options(self, factors: Any, result: Any) -> dict[str, Any]:
        right = (self.columns, TILE) if self.transpose_rhs else (TILE, self.columns)
        scratch = Scratch(
            swizzled(self._stages, 2, TILE, TILE, dtype=factors),
            swizzled(self._stages, *right, dtype=factors),
            swizzled(2, 2, TILE, piece_width(result), dtype=result),
            plgpu.Barrier(num_arrivals=3, num_barriers=self._stages),
            plgpu.ClusterBarrier(
                collective_axes=("block",), num_barriers=self._stages, num_arrivals=2
            ),
        )
        return {"grid": self.clusters, "cluster": 2, "warpgroups": 3, "scratch": scratch}

    def run(
        self,
        index: Array,
        factors: Sequence[tuple[Any, Any]],
        scratch: Scratch,
        sizes: tuple[Any, ...],
        begin: Callable[[Array, Array, Array], Callable[..., None]],
        splits: Any = 1,
    ) -> None:
        """Multiplies at least `sizes`: rows, columns, and each product's depth in `splits` parts.

        `begin(row, column, split)` is called before a warpgroup multiplies the 64 rows that
        start at `(row, column)`. The function that it returns gets the products.
        """
        member, block = lax.axis_index("warpgroup"), lax.axis_index("block")
        height, width = (2 * ROWS, self.columns) if self.stacked else (ROWS, 2 * self.columns)
        rows, columns, band = _parts(sizes[0], height), _parts(sizes[1], width), _BAND // height
        turns = _parts(rows * columns * splits - index, self.clusters)

        def place(turn: Array) -> tuple[Array, Array, Array]:
            split, tile = _divmod(index + turn * self.clusters, rows * columns)
            bands, tile = _divmod(tile, band * columns)
            column, row = _divmod(tile, jnp.minimum(band, rows - bands * band))
            row = (bands * band + row) * height + (block * ROWS if self.stacked else 0)
            return row, column * width + (0 if self.stacked else block * self.columns), split

        def steps(depth: Any, split: Array) -> tuple[Array, Array]:
            """The first step of this part of the contraction, and how many it has."""
            share = _parts(_parts(depth, TILE), splits)
            return split * share, jnp.clip(_parts(depth, TILE) - split * share, 0, share)

        def fetch(turn: Array, done: Array) -> Array:
            row, column, split = place(turn)
            for (left, right), depth in zip(factors, sizes[2:], strict=True):
                first, count = steps(depth, split)
                step = partial(self._fetch, left, right, scratch, row, column)
                done = lax.fori_loop(first, first + count, step, done)
            return done

        def multiply(turn: Array, done: Array) -> Array:
            row, column, split = place(turn)
            finish, products = begin(row + member * TILE, column, split), []
            counts = [steps(depth, split)[1] for depth in sizes[2:]]
            for count in counts if self.products > 1 else [sum(counts[1:], counts[0])]:
                products.append(self._product(scratch, done, count))
                done += count
            finish(*products)
            return done

        def fetching() -> None:
            plgpu.set_max_registers(40, action="decrease")
            done = lax.fori_loop(0, turns, fetch, jnp.int32(0))

            # No block may exit while the other can still signal it.
            @pl.loop(jnp.maximum(done - self._stages, 0), done)
            def _(step: Array) -> None:
                plgpu.barrier_wait(scratch.free.at[self._stage(step)])

        def multiplying() -> None:
            plgpu.set_max_registers(232, action="increase")
            lax.fori_loop(0, turns, multiply, jnp.int32(0))
            plgpu.wait_smem_to_gmem(0)

        lax.cond(member == 2, fetching, multiplying)

    def _fetch(
        self,
        left: Any,
        right: Any,
        scratch: Scratch,
        row: Any,
        column: Any,
        step: Array,
        done: Array,
    ) -> Array:
        """Starts the copies for one step of a contraction, after `done` others."""
        stage, deep = self._stage(done), pl.ds(step * TILE, TILE)
        pl.when(done >= self._stages)(lambda: plgpu.barrier_wait(scratch.free.at[stage]))

        def copy(ref: Any, part: Any, is_depth_first: bool, to: Any, is_common: bool) -> None:
            source = ref.at[deep, part] if is_depth_first else ref.at[part, deep]
            axes = "block" if is_common else None
            plgpu.copy_gmem_to_smem(source, to, scratch.full.at[stage], collective_axes=axes)

        for half in range(2):
            part, to = pl.ds(row + half * TILE, TILE), scratch.left.at[stage, half]
            copy(left, part, self.transpose_lhs, to, not self.stacked)
        part, to = pl.ds(column, self.columns), scratch.right.at[stage]
        copy(right, part, not self.transpose_rhs, to, self.stacked)
        return done + 1

    def _product(self, scratch: Scratch, done: Array, count: Array) -> Array:
        """This warpgroup's product over the `count` steps that are fetched after `done` others."""

        def release(step: Array) -> None:
            synchronise_warpgroup()
            plgpu.barrier_arrive(scratch.free.at[self._stage(step)])

        def accumulate(product: Any) -> Array:
            @pl.loop(done, done + count)
            def _(step: Array) -> None:
                stage = self._stage(step)
                plgpu.barrier_wait(scratch.full.at[stage])
                left = scratch.left.at[stage, lax.axis_index("warpgroup")]
                right = transposed(scratch.right.at[stage], self.transpose_rhs)
                plgpu.wgmma(product, transposed(left, self.transpose_lhs), right)
                plgpu.wgmma_wait(1)
                pl.when(step > done)(lambda: release(step - 1))

            return product[...]

        product = pl.run_scoped(accumulate, plgpu.ACC((TILE, self.columns), jnp.float32))
        pl.when(count > 0)(lambda: release(done + count - 1))
        return product

    def _stage(self, step: Array) -> Array:
        # Without a sign, the remainder takes fewer instructions.
        return lax.rem(step.astype(jnp.uint32), jnp.uint32(self._stages)).astype(jnp.int32)


def piece_width(dtype: Any) -> int:
    return 128 // jnp.dtype(dtype).itemsize


def send(
    scratch: Scratch, turn: int, piece: Array, to: Any, start: Callable = plgpu.copy_smem_to_gmem
) -> None:
    """Stores 64 rows of `piece_width` through a warpgroup's two buffers, which take turns."""
    staging = scratch.outgoing.at[lax.axis_index("warpgroup"), turn % 2]
    plgpu.wait_smem_to_gmem(1, wait_read_only=True)
    staging[...] = piece.astype(staging.dtype)
    plgpu.commit_smem()
    start(staging, to)


def _parts(size: Any, part: Any) -> Array:
    return lax.div(jnp.int32(size + part - 1), part)


def _divmod(a: Array, b: Array) -> tuple[Array, Array]:
    return lax.div(a, b), lax.rem(a, b)
