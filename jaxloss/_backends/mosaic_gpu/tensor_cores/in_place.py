"""One pass over stored blocks, which overwrites the first. XLA takes more memory, or more time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.head.plan import PAIRED_GROUP as GROUP
from jaxloss._backends.mosaic_gpu.launch import launch
from jaxloss._backends.mosaic_gpu.tensor_cores.tiles import TILE, load_spread, swizzled

_SHAPE = (TILE, GROUP)


def overwritten(
    of: Callable[..., Array], blocks: Any, of_rows: Any, of_classes: Any, live: Array
) -> Array:
    """`of(blocks, of_rows, of_classes)` for the `live` examples. All three are pytrees.

    `of_rows` has `[R, 1]`, or a column for each group of classes. `of_classes` has `[1, C]`.
    """
    (first, *others), structure = jax.tree.flatten(blocks)
    groups = first.shape[1] // GROUP

    def overwrite(index: Array, refs: Any, output: Any, scratch: Any) -> None:
        (others, of_rows, of_classes, live), (held, loaded) = refs, scratch
        row, group = lax.div(index, groups) * TILE, lax.rem(index, groups)
        window = pl.ds(row, TILE), pl.ds(group * GROUP, GROUP)

        def per_row(ref: Any) -> Array:
            return load_spread(ref.at[group if ref.shape[0] > 1 else 0], row, 0, _SHAPE)

        @pl.when(row < live[0])
        def _() -> None:
            for source, to in zip((output, *others), held, strict=True):
                plgpu.copy_gmem_to_smem(source.at[window], to, loaded)
            rows = jax.tree.map(per_row, of_rows)
            classes = jax.tree.map(lambda r: load_spread(r, group * GROUP, 1, _SHAPE), of_classes)
            plgpu.barrier_wait(loaded)
            tiles = jax.tree.unflatten(structure, [ref[...].astype(jnp.float32) for ref in held])
            held[0][...] = of(tiles, rows, classes).astype(first.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(held[0], output.at[window])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    vectors = jax.tree.map(jnp.transpose, of_rows), jax.tree.map(jnp.ravel, of_classes)
    scratch = [swizzled(*_SHAPE)] * (1 + len(others)), plgpu.Barrier(num_arrivals=1 + len(others))
    grid = groups * len(first) // TILE
    return launch(overwrite, (others, *vectors, live), first, grid=grid, scratch=scratch)
