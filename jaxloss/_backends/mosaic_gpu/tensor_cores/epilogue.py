"""Runs an `Epilogue` on a tile of products that is still in registers."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.head import sums
from jaxloss._backends.head.float16 import Scaled, unit_for
from jaxloss._backends.head.types import Block, Epilogue, Stored, Sums, Tile
from jaxloss._backends.mosaic_gpu.intrinsics import fast_reciprocal
from jaxloss._backends.mosaic_gpu.launch import filled
from jaxloss._backends.mosaic_gpu.tensor_cores.tiles import LAYOUT, TILE, load_spread, spread, tanh
from jaxloss._core.negatives import Hidden
from jaxloss._core.numerics import RECIPROCAL, lowest, using

_SHAPE = (TILE, TILE)


class Inputs(NamedTuple):
    """A `Block` for a kernel: its vectors are flat, and its indices `[K, R]`."""

    block: Any
    # For each tile, the range of slots k in which some example has a hit there. Most tiles have
    # none and no masked class. They take a branch that reads neither the mask nor `entries`.
    table: Any
    exclusions: Any  # The same for the excluded classes, if there are any.
    # If given, the stored values are `entries` at the hits, and then times `factor`.
    entries: Any = None
    factor: Any = None


def inputs_of(block: Block, width: int, lists_hits: bool = True) -> Inputs:
    """Unless the table `lists_hits`, every tile compares its classes with each example's one."""
    indices, table = _with_ranges(block.indices, width, lists_hits)
    hidden, exclusions, is_plain = block.hidden or Hidden(), None, block.class_mask
    if hidden.class_ids is not None:
        is_plain = ~_is_duplicate(block, hidden) & (True if is_plain is None else is_plain)
    if is_plain is not None:
        is_plain = is_plain.reshape(-1, TILE).all(1, keepdims=True)
        table = jnp.where(is_plain[None], table, jnp.maximum(table, jnp.int32([[[0, 1]]])))
    if hidden.excluded is not None:
        excluded, exclusions = _with_ranges(hidden.excluded, width, True)
        hidden = hidden._replace(excluded=excluded)
    mask, vectors = jax.tree.map(
        lambda v: v.ravel().astype(jnp.float32), (block.class_mask, block.vectors)
    )
    hidden = Hidden(hidden.excluded, *jax.tree.map(jnp.ravel, hidden[1:]))
    flat = block._replace(indices=indices, class_mask=mask, vectors=vectors, hidden=hidden)
    is_needed = lists_hits or is_plain is not None or exclusions is not None
    return Inputs(flat, table if is_needed else None, exclusions)


def _with_ranges(indices: Array, width: int, is_filled: bool) -> tuple[Array, Array]:
    """The indices as `[K, R]`, and their table. An empty table has a single row."""
    examples, slots = indices.shape
    indices = jnp.sort(indices) if slots > 1 else indices  # For narrow ranges.
    # A range is stored as `(-first, stop)`, so that one scatter of maxima finds both.
    shape = examples // TILE if is_filled else 1, width // TILE, 2
    table = jnp.broadcast_to(jnp.int32([1 - slots, 0]), shape)
    if is_filled:
        example, slot = jnp.indices(indices.shape, jnp.int32)
        at = table.at[example // TILE, jnp.where(indices < 0, width, indices) // TILE]
        table = at.max(jnp.stack([-slot, slot + 1], -1), mode="drop")
    return indices.T, table


def _is_duplicate(block: Block, hidden: Hidden) -> Array:
    """Whether a class has the id of some example's label, and is not that label."""
    ids, labels = lax.sort((hidden.label_ids[:, 0], block.indices[:, 0]), num_keys=2)
    search = partial(jnp.searchsorted, ids, hidden.class_ids, method="scan_unrolled")
    first, last = search(side="left"), search(side="right") - 1
    classes = jnp.arange(first.size, dtype=jnp.int32)[None]
    return (first <= last) & ((labels[first] != classes) | (labels[last] != classes))


def prepare(
    epilogue: Epilogue,
    block: Block,
    refs: Inputs,
    corner: tuple[Any, Any],
    wanted: Sums,
    by_class: bool = False,
    lists_hits: bool = True,
    dtype: Any = jnp.bfloat16,
    layout: Any = LAYOUT,
) -> Callable[[Array], tuple[Stored, Sums]]:
    """Starts the loads for the tile at an example and a class, so that they overlap a matmul.

    The function returned gives the stored values, and the `wanted` sums along the tile's rows.
    Those are classes if `by_class`, and then `total` sums the stored values. Else examples.
    """
    (example, first_class), class_axis = corner, 0 if by_class else 1

    def per_example(ref: Any) -> Array:
        return load_spread(ref, example, 1 - class_axis, _SHAPE, layout)

    def per_class(ref: Any) -> Array:
        return load_spread(ref, first_class, class_axis, _SHAPE, layout)

    def load(vector: Array, ref: Any) -> Array:
        return ref[0] if vector.size == 1 else (per_class, per_example)[len(vector) > 1](ref)

    def columns() -> Array:
        return plgpu.broadcasted_iota(jnp.int32, _SHAPE, class_axis, layout=layout)

    def offsets(indices: Any, slot: Any) -> Array:
        return per_example(indices.at[slot]) - first_class

    def of_tile(products: Array, hits: Array, mask: Any, entries: Any) -> tuple[Stored, Sums]:
        with using(RECIPROCAL, fast_reciprocal(layout)):
            stored, summands = epilogue(Tile(products, hits, mask, vectors, tanh))
        values = stored.values if entries is None else jnp.where(hits, entries, stored.values)
        values = values if factor is None else values * factor
        if by_class:
            summands = Sums(total=None if wanted.total is None else values)
        summands, slopes = jax.tree.map(
            lambda x: plgpu.layout_cast(x, layout), (summands, stored.cap_slopes)
        )
        stored = jax.tree.map(partial(_in_half_precision, dtype, layout), Stored(values, slopes))
        return stored, sums.of_tile(summands, wanted, _Lanes(first_class, layout))

    def usual(products: Array) -> tuple[Stored, Sums]:
        hits = jnp.zeros(_SHAPE, bool) if label is None else label == columns()
        return of_tile(products, hits, None, None)

    def is_listed(indices: Any, first: Array, stop: Array) -> Array:
        def mark(slot: Array, marks: Array) -> Array:
            return jnp.where(offsets(indices, slot) == columns(), columns(), marks)

        marks = plgpu.layout_cast(offsets(indices, first), layout)
        if indices.shape[0] > 1:  # Even a loop of no turns would spill registers.
            marks = lax.fori_loop(first + 1, stop, mark, marks)
        return marks == columns()

    def rare(products: Array) -> tuple[Stored, Sums]:
        hits, hidden = is_listed(refs.block.indices, *ranges[0]), refs.block.hidden
        mask = jax.tree.map(lambda ref: per_class(ref) != 0, refs.block.class_mask)
        if block.hidden:
            is_excluded = is_listed(hidden.excluded, *ranges[1]) if ranges[1:] else None
            ids = (
                jax.tree.map(per_class, hidden.class_ids),
                jax.tree.map(per_example, hidden.label_ids),
            )
            mask = Hidden(None, *ids).mask(mask, hits, is_excluded)
        return of_tile(products, hits, mask, jax.tree.map(per_example, refs.entries))

    def slots(table: Any) -> tuple[Array, Array]:
        own = table.at[
            lax.div(example, TILE) if table.shape[0] > 1 else 0, lax.div(first_class, TILE)
        ]
        return 0 - own[0], own[1]

    vectors = jax.tree.map(load, block.vectors, refs.block.vectors)
    factor = jax.tree.map(per_example, refs.factor)
    label = None if lists_hits else offsets(refs.block.indices, 0)
    if refs.table is None:
        return usual
    ranges = [slots(table) for table in (refs.table, refs.exclusions) if table is not None]
    is_rare = reduce(jnp.logical_or, (stop > 0 for _, stop in ranges))
    return lambda products: lax.cond(is_rare, rare, usual, products)


def _in_half_precision(dtype: Any, layout: Any, values: Array) -> Any:
    if dtype == jnp.bfloat16:
        return values.astype(dtype)
    units = unit_for(jnp.abs(plgpu.layout_cast(values, layout)).max(1))
    return Scaled((values * spread(1 / units, 0, _SHAPE, layout)).astype(dtype), units)


def no_sums(wanted: Sums, layout: Any = LAYOUT) -> Sums:
    """What `sums.merged` starts from, for each row of a tile."""
    zeros = jax.tree.map(lambda dtype: filled((TILE,), 0, layout.reduce(1), dtype), wanted)
    if wanted.peak is None:
        return zeros
    return zeros._replace(peak=filled((TILE,), lowest(jnp.float32), layout.reduce(1)))


class _Lanes(NamedTuple):
    first_class: Any
    layout: Any

    def reduce(self, summands: Sums) -> Sums:
        found = jax.tree.map(lambda x: x.sum(1), summands._replace(peak=None))
        return found._replace(peak=None if summands.peak is None else summands.peak.max(1))

    def spread(self, of_rows: Array) -> Array:
        return spread(of_rows, 0, _SHAPE, self.layout)

    def argmax(self, logits: Array, peak: Array) -> Array:
        columns = plgpu.broadcasted_iota(jnp.int32, _SHAPE, 1, layout=self.layout)
        place = jnp.where(logits < self.spread(peak), TILE, columns)
        return place.astype(jnp.float32).min(1).astype(jnp.int32) + self.first_class
