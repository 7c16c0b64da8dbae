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
from jaxloss._backends.mosaic_gpu.tensor_cores.tiles import IN_EIGHTS, TILE, load_spread

_SHAPE, _STARTS = (TILE, TILE), range(0, GROUP, TILE)


def overwritten(
    of: Callable[..., Array], blocks: Any, of_rows: Any, of_classes: Any, live: Array
) -> Array:
    """`of(blocks, of_rows, of_classes)` for the `live` examples. All three are pytrees.

    `of_rows` has `[R, 1]`, or a column for each of some equal groups of whole tiles.
    `of_classes` has `[1, C]`.
    """
    (first, *others), structure = jax.tree.flatten(blocks)
    width = first.shape[1]

    def overwrite(index: Array, refs: Any, output: Any, _: None) -> None:
        others, of_rows, of_classes, live = refs
        row, column = lax.div(index, width // GROUP) * TILE, lax.rem(index, width // GROUP) * GROUP

        def read(column: Array) -> tuple[Any, tuple]:
            def per_row(ref: Any) -> Array:
                own = ref.at[lax.div(column, width // ref.shape[0])]
                return load_spread(own, row, 0, _SHAPE, IN_EIGHTS)

            per_class = partial(load_spread, start=column, axis=1, shape=_SHAPE, layout=IN_EIGHTS)
            windows = [ref.at[pl.ds(row, TILE), pl.ds(column, TILE)] for ref in (output, *others)]
            tiles = [plgpu.load(window, layout=IN_EIGHTS, optimized=False) for window in windows]
            vectors = jax.tree.map(per_row, of_rows), jax.tree.map(per_class, of_classes)
            return windows[0], (tiles, *vectors)

        @pl.when(row < live[0])
        def of_live_rows() -> None:  # All loads come first, so that they overlap.
            for to, (tiles, *vectors) in [read(column + start) for start in _STARTS]:
                tiles = jax.tree.unflatten(structure, [x.astype(jnp.float32) for x in tiles])
                to[...] = of(tiles, *vectors).astype(first.dtype)

    flat = jax.tree.map(jnp.transpose, of_rows), jax.tree.map(jnp.ravel, of_classes)
    return launch(overwrite, (others, *flat, live), first, grid=width // GROUP * len(first) // TILE)
