"""Streams any elementwise formula: its value and gradient in one pass over memory."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss import _positives
from jaxloss._job import Job, Operands, formula_operands, scaled, slope_dtype, weigh
from jaxloss._kernels import geometry
from jaxloss._kernels.intrinsics import fast_divide
from jaxloss._kernels.launch import Refs, launch
from jaxloss._kernels.tiles import RowTiles, Span, Table, cotangent


def evaluate(job: Job, operands: Operands, wanted: frozenset[str]) -> tuple[Array, Operands]:
    shape = operands["predictions"].shape
    column_axes = geometry.column_axes(job, operands)
    if math.prod(shape[len(shape) - column_axes :]) < geometry.MIN_WIDTH:
        sums, slopes = _as_one_row(job, operands, wanted)
    else:
        sums, slopes = _stream(job, operands, wanted, column_axes)
    return scaled(sums.sum(job.sum_axes, keepdims=True), operands), slopes


def _as_one_row(job: Job, operands: Operands, wanted: frozenset[str]) -> tuple[Array, Operands]:
    """Rows too narrow for a tile: spell out the broadcasts, and leave the sums to XLA."""
    shape, size = operands["predictions"].shape, operands["predictions"].size
    operands = dict(operands)
    if "positives" in operands:
        operands["labels"] = _positives.dense(operands.pop("positives"), shape)

    def flat(name: str, value: Array) -> Array:
        if value.size == 1 and name != "predictions":
            return value.reshape(1)
        return jnp.pad(
            jnp.broadcast_to(value, shape).ravel(), (0, max(0, geometry.MIN_WIDTH - size))
        )

    operands = {name: flat(name, value) for name, value in operands.items()}
    outputs = _stream(dataclasses.replace(job, sum_axes=()), operands, wanted, 1)
    return jax.tree.map(lambda output: output[:size].reshape(shape), outputs)


def _stream(
    job: Job, operands: Operands, wanted: frozenset[str], column_axes: int
) -> tuple[Array, Operands]:
    """Weighted terms, summed along the rows if the job sums there, and scaled slopes."""
    predictions = operands["predictions"]
    width = math.prod(predictions.shape[-column_axes:])
    cut = geometry.streaming_cut(width, predictions.itemsize)
    table = Table(job, operands, column_axes, cut)
    sums_rows = any(a in job.sum_axes and predictions.shape[a] > 1 for a in range(-column_axes, 0))
    # In tiles. Any further ahead, blocks push each other's data out of the L2 cache.
    lookahead = 2 if any(operands[name].itemsize == 1 for name in table.per_column) else 1

    def elementwise(index: Array, refs: Refs, outputs: Refs, _: Refs) -> None:
        tiles = RowTiles(table, refs, lax.div(index, cut.blocks), lax.rem(index, cut.blocks))
        per_row = tiles.per_row()
        keep = per_row.pop("where", None)
        factor = cotangent(per_row)

        def process(span: Span) -> Array:
            tile = {name: tiles.decoded(name, tiles.fetch(name, span)) for name in table.per_column}
            arguments = formula_operands(per_row | tile)
            if "positives" in refs:
                arguments["labels"] = _marks(tiles, span)
            terms, slopes = job.formula(**arguments, divide=fast_divide(span.layout))
            terms = weigh(terms, tile)
            if wanted:
                slopes *= factor * cotangent(tile)
                slopes = jnp.where(tile["where"], slopes, 0.0) if "where" in tile else slopes
                tiles.store(outputs["slopes"], span, slopes)
            if not sums_rows:
                tiles.store(outputs["terms"], span, weigh(terms, per_row))
            return span.counted(terms)

        def step(index: Array, sums: Array) -> Array:
            tiles.prefetch(index + lookahead)
            return sums + process(tiles.span(index))

        def work() -> Array:
            for ahead in range(1, min(lookahead, cut.steps)):
                tiles.prefetch(jnp.int32(ahead))
            total = lax.fori_loop(0, tiles.steps, step, tiles.span(0).filled(0.0)).sum()
            if cut.ragged:
                total += lax.cond(
                    tiles.block == 0,
                    lambda: jnp.add(*map(process, tiles.edges())).sum(),
                    lambda: jnp.float32(0),
                )
            return weigh(total, per_row)

        def skip() -> Array:
            for name in sorted(outputs.keys() - {"sums"}):
                tiles.clear(outputs[name])
            return jnp.float32(0)

        total = work() if keep is None else lax.cond(keep, work, skip)
        if sums_rows:
            outputs["sums"][index] = total

    grid = table.rows * cut.blocks
    sums_type = jax.ShapeDtypeStruct((grid,), job.dtype)
    types = {"sums": sums_type} if sums_rows else {"terms": table.output(job.dtype)}
    if wanted:
        types["slopes"] = table.output(slope_dtype(predictions.dtype))
    found = launch(elementwise, table.matrices, types, grid=grid)
    if sums_rows:
        sums = found["sums"].reshape(table.rows, -1).sum(1)
        sums = sums.reshape(table.row_shape + (1,) * column_axes)
    else:
        sums = found["terms"].reshape(predictions.shape)
    return sums, {name: found["slopes"].reshape(predictions.shape) for name in wanted}


def _marks(tiles: RowTiles, span: Span) -> Array:
    """The labels of a tile. Only the indices that fall inside it cost vector work."""
    ref, row = tiles.refs["positives"], tiles.row_of("positives")
    slots, stop = ref.shape[1], span.start + span.size
    bounds: list[Any] = [0, slots]
    if _positives.is_searched(slots):
        ends = (jnp.int32(span.start), jnp.int32(stop))
        bounds = [_positives.count_below(lambda slot: ref[row, slot], slots, end) for end in ends]

    def mark(slot: Array, marks: Array) -> Array:
        index = ref[row, slot]
        inside = (index >= span.start) & (index < stop)
        return lax.cond(
            inside, lambda: jnp.where(span.columns() == index, 1.0, marks), lambda: marks
        )

    return lax.fori_loop(bounds[0], bounds[1], mark, span.filled(0.0)) != 0
