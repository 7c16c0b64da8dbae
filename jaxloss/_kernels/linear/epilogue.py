"""Turns one tile of `features @ kernel`, still in registers, into terms and slopes."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._formulas import sigmoid
from jaxloss._kernels.intrinsics import fast_divide
from jaxloss._kernels.launch import Refs
from jaxloss._kernels.linear.tiles import TILE

_SHAPE = (TILE, TILE)
_LAYOUT = plgpu.Layout.WGMMA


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
    scale = refs["scale"][0] if "scale" in refs else 1.0
    per_class = {
        n: along(class_axis, refs[n], class_tile) for n in ("bias", "pos_weight") if n in refs
    }
    weights: Any = 1.0
    if "weights" in refs:
        ref = refs["weights"]
        weights = ref[0] if ref.shape == (1,) else along(1 - class_axis, ref, example_tile)

    def at_positives(change: Callable[[Array], Array], tile: Array) -> Array:
        """Most tiles hold no positive, and skip this loop."""
        columns = plgpu.broadcasted_iota(jnp.int32, _SHAPE, class_axis, layout=_LAYOUT)

        def visit(slot: Array, tile: Array) -> Array:
            index = along(1 - class_axis, refs["positives"].at[slot], example_tile)
            return jnp.where(index - class_tile * TILE == columns, change(tile), tile)

        # Unlike `-first`, this drops the type's mesh axes, as the loop's `+ 1` does.
        return lax.fori_loop(0 - first, stop, visit, tile)

    def finish(products: Array) -> tuple[Array, Array, Array]:
        logits = scale * products + per_class["bias"] if "bias" in refs else scale * products
        pos_weight = per_class.get("pos_weight")
        terms, slopes = sigmoid.hard(logits, at_positives, pos_weight, fast_divide(_LAYOUT))
        slopes *= weights
        return (terms * weights).sum(1), slopes.sum(1), slopes.astype(jnp.bfloat16)

    return finish
