"""One pass over stored blocks, which overwrites the first. XLA takes more memory, or more time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.head.plan import PAIRED_GROUP as GROUP
from jaxloss._backends.mosaic_gpu.launch import launch
from jaxloss._backends.mosaic_gpu.tensor_cores.tiles import TILE, load_spread, swizzled

_SHAPE, _STARTS = (TILE, TILE), range(0, GROUP, TILE)


def overwritten(
    of: Callable[..., Array], blocks: Any, of_rows: Any, of_classes: Any, live: Array
) -> Array:
    """`of(blocks, of_rows, of_classes)` for the `live` examples. All three are pytrees.

    `of_rows` has `[R, 1]`, or a column for each of some equal groups of whole tiles.
    `of_classes` has `[1, C]`.
    """
    (first, *others), structure = jax.tree.flatten(blocks)
    width, count = first.shape[1], 1 + len(others)

    def overwrite(index: Array, refs: Any, output: Any, scratch: Any) -> None:
        (others, of_rows, of_classes, live), (held, loaded) = refs, scratch
        row, column = lax.div(index, width // GROUP) * TILE, lax.rem(index, width // GROUP) * GROUP
        window = pl.ds(row, TILE), pl.ds(column, GROUP)

        def vectors(column: Array) -> tuple[Any, Any]:
            def per_row(ref: Any) -> Array:
                own = ref.at[lax.div(column, width // ref.shape[0])]
                return load_spread(own, row, 0, _SHAPE)

            per_class = partial(load_spread, start=column, axis=1, shape=_SHAPE)
            return jax.tree.map(per_row, of_rows), jax.tree.map(per_class, of_classes)

        @pl.when(row < live[0])
        def _() -> None:
            for source, to in zip((output, *others), held, strict=True):
                plgpu.copy_gmem_to_smem(source.at[window], to, loaded)
            read = [vectors(column + start) for start in _STARTS]
            plgpu.barrier_wait(loaded)
            for start, own in zip(_STARTS, read, strict=True):
                tiles = [ref[:, start : start + TILE].astype(jnp.float32) for ref in held]
                found = of(jax.tree.unflatten(structure, tiles), *own)
                held[0][:, start : start + TILE] = found.astype(first.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(held[0], output.at[window])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    flat = jax.tree.map(jnp.transpose, of_rows), jax.tree.map(jnp.ravel, of_classes)
    scratch = [swizzled(TILE, GROUP, dtype=first.dtype)] * count, plgpu.Barrier(num_arrivals=count)
    grid = width // GROUP * len(first) // TILE
    return launch(overwrite, (others, *flat, live), first, grid=grid, scratch=scratch)
