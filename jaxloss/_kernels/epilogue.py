"""Turns one tile of `features @ kernel`, still in registers, into terms and slopes."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._formulas import sigmoid
from jaxloss._kernels.intrinsics import fast_divide
from jaxloss._kernels.launch import Refs, filled

TILE = 64
_SHAPE = (TILE, TILE)
_LAYOUT = plgpu.Layout.WGMMA
ROW_LAYOUT = _LAYOUT.reduce(1)


def prepare(
    refs: Refs, row_tile: Any, column_tile: Any, by_class: bool
) -> Callable[[Array], tuple[Array, Array, Array]]:
    """Starts the loads that a tile needs, so that they overlap with its matmul.

    The tile's rows are classes if `by_class`, else examples. The function returned gives
    the row sums of the weighted terms and slopes, and the slopes in bfloat16.
    """
    class_axis = 0 if by_class else 1
    class_tile, example_tile = (row_tile, column_tile) if by_class else (column_tile, row_tile)

    def along(axis: int, ref: Any, tile: Any) -> Array:
        window = ref.at[pl.ds(tile * TILE, TILE)]
        vector = plgpu.load(window, layout=_LAYOUT.reduce(1 - axis), optimized=False)
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, _SHAPE, (axis,)), _LAYOUT)

    first, stop = (refs["slots"][example_tile, class_tile, end] for end in range(2))
    scale, bias = refs["scale"][0], along(class_axis, refs["bias"], class_tile)
    weights = along(1 - class_axis, refs["weights"], example_tile)

    def labels() -> Array:
        columns = plgpu.broadcasted_iota(jnp.int32, _SHAPE, class_axis, layout=_LAYOUT)

        def mark(slot: Array, marks: Array) -> Array:
            index = along(1 - class_axis, refs["positives"].at[slot], example_tile)
            return jnp.where(index - class_tile * TILE == columns, 1.0, marks)

        return lax.fori_loop(-first, stop, mark, filled(_SHAPE, 0.0, _LAYOUT)) != 0

    def finish(products: Array) -> tuple[Array, Array, Array]:
        def apply(labels: Array, pos_weight: Array | None) -> tuple[Array, Array, Array]:
            logits = scale * products + bias
            terms, slopes = sigmoid.plain(logits, labels, pos_weight, divide=fast_divide(_LAYOUT))
            slopes *= weights
            return (terms * weights).sum(1), slopes.sum(1), slopes.astype(jnp.bfloat16)

        def with_positives() -> tuple[Array, Array, Array]:
            weighted = "pos_weight" in refs
            return apply(labels(), along(class_axis, refs["pos_weight"], class_tile) if weighted else None)

        # Most tiles hold no positive, and there the compiler folds the labels away.
        return lax.cond(stop > 0, with_positives, lambda: apply(jnp.zeros((), bool), None))

    return finish
