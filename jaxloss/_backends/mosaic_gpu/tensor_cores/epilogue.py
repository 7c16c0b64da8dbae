"""Runs an `Epilogue` on a tile of products that is still in registers."""

from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.chunked import entropy
from jaxloss._backends.chunked.epilogue import Epilogue
from jaxloss._backends.mosaic_gpu.intrinsics import fast_reciprocal
from jaxloss._backends.mosaic_gpu.launch import Refs, filled
from jaxloss._backends.mosaic_gpu.tensor_cores.tiles import LAYOUT, TILE, load_spread, spread, tanh
from jaxloss._core.job import Operands
from jaxloss._core.numerics import lowest, using_reciprocal

_SHAPE = (TILE, TILE)
# Most tiles hold no label and no masked class. They take a branch that never reads these.
RARE = ("class_mask", "at_label")


def with_table(epilogue: Epilogue, inputs: Operands, lists_labels: bool = True) -> Operands:
    """Adds, for each tile, the range of slots `k` in which some example has a label there.

    A range is stored as `(-first, stop)`, so that one scatter of maxima finds both. A tile
    with a masked class gets one too, so that it also takes the slower branch.
    """
    examples, slots = inputs["indices"].shape
    indices = jnp.sort(inputs["indices"]) if slots > 1 else inputs["indices"]  # For narrow ranges.
    inputs = inputs | {"indices": indices.T}
    table = jnp.array([[-slots, 0]], jnp.int32)
    if "class_mask" in inputs:
        is_whole = inputs["class_mask"].reshape(-1, TILE).all(1, keepdims=True)
        table = jnp.where(is_whole, table, jnp.array([[0, 1]], jnp.int32))
    table = jnp.broadcast_to(table, (examples // TILE, epilogue.width // TILE, 2))
    if not lists_labels:
        return inputs | {"table": table[:1]} if "class_mask" in inputs else inputs
    example, slot = jnp.indices(indices.shape, jnp.int32)
    at = table.at[example // TILE, jnp.where(indices < 0, epilogue.width, indices) // TILE]
    return inputs | {"table": at.max(jnp.stack([-slot, slot + 1], -1), mode="drop")}


def prepare(
    epilogue: Epilogue,
    refs: Refs,
    example: Any,
    first_class: Any,
    names: Iterable[str],
    by_class: bool = False,
    lists_labels: bool = True,
) -> Callable[[Array], tuple[Array, Operands]]:
    """Starts the loads for the tile that begins there, so that they overlap with a matmul.

    The function returned gives the stored values, and the sums `names` along the tile's rows.
    Those are classes if `by_class`, else examples. Unless the table `lists_labels`, every tile
    compares its classes with the one label of each example.
    """
    class_axis = 0 if by_class else 1

    def load(name: str, ref: Any = None) -> Array:
        ref = refs[name] if ref is None else ref
        if name in epilogue.scalars:
            return ref[0]
        axis, start = (
            (class_axis, first_class) if name in epilogue.per_class else (1 - class_axis, example)
        )
        return load_spread(ref, start, axis, _SHAPE)

    def columns() -> Array:
        return plgpu.broadcasted_iota(jnp.int32, _SHAPE, class_axis, layout=LAYOUT)

    def offsets(slot: Any) -> Array:
        return load("indices", refs["indices"].at[slot]) - first_class

    def of_tile(products: Array, rare: Operands, hits: Array) -> tuple[Array, Operands]:
        tile = common | {name: rare[name] for name in RARE if name in epilogue.names}
        with using_reciprocal(fast_reciprocal(LAYOUT)):
            stored, summands = epilogue.apply(products, tile, hits, tanh)
        summands = {k: plgpu.layout_cast(v, LAYOUT) for k, v in summands.items() if k in names}
        sums = {k: v.max(1) if k == "peak" else v.sum(1) for k, v in summands.items()}
        if "prediction" in names:
            place = jnp.where(summands["peak"] < spread(sums["peak"], 0, _SHAPE), TILE, columns())
            sums["prediction"] = place.astype(jnp.float32).min(1).astype(jnp.int32) + first_class
        if "drop" in names:
            peak = spread(sums["peak"], 0, _SHAPE)
            about_peak = entropy.summands(summands["peak"], summands["rest"], peak)
            sums |= {name: value.sum(1) for name, value in about_peak.items()}
        return stored.astype(jnp.bfloat16), sums

    def usual(products: Array) -> tuple[Array, Operands]:
        hits = jnp.zeros(_SHAPE, bool) if label is None else label == columns()
        return of_tile(
            products, {"class_mask": jnp.ones(_SHAPE, bool), "at_label": jnp.float32(0)}, hits
        )

    def rare(products: Array) -> tuple[Array, Operands]:
        def mark(slot: Array, marks: Array) -> Array:
            return jnp.where(offsets(slot) == columns(), columns(), marks)

        hits = (
            lax.fori_loop(first + 1, stop, mark, plgpu.layout_cast(offsets(first), LAYOUT))
            == columns()
        )
        tile = {name: load(name) for name in RARE if name in epilogue.names}
        return of_tile(
            products, {k: v != 0 if k == "class_mask" else v for k, v in tile.items()}, hits
        )

    common = {name: load(name) for name in epilogue.names if name not in RARE}
    label = None if lists_labels else offsets(0)
    if "table" not in refs:
        return usual
    table = refs["table"].at[
        lax.div(example, TILE) if lists_labels else 0, lax.div(first_class, TILE)
    ]
    first, stop = 0 - table[0], table[1]
    return lambda products: lax.cond(first < stop, rare, usual, products)


def no_sums(names: Iterable[str]) -> Operands:
    """What `merged` starts from, for each row of a tile."""
    start = {"peak": (lowest(jnp.float32), jnp.float32), "prediction": (0, jnp.int32)}
    starts = {name: start.get(name, (0.0, jnp.float32)) for name in names}
    return {
        k: filled((TILE,), value, LAYOUT.reduce(1), dtype) for k, (value, dtype) in starts.items()
    }


def merged(sums: Operands, later: Operands) -> Operands:
    """The sums over two ranges of columns together."""
    found = {name: sums[name] + later[name] for name in sums}
    if "peak" in sums:
        found["peak"] = jnp.maximum(sums["peak"], later["peak"])
    if "drop" in sums:
        first, second = (entropy.about(found["peak"], part) for part in (sums, later))
        found |= {name: first[name] + second[name] for name in first}
    if "prediction" in sums:
        is_higher = later["peak"] > sums["peak"]
        found["prediction"] = jnp.where(is_higher, later["prediction"], sums["prediction"])
    return found
