"""Streams any elementwise formula: its value and gradient in one pass over memory."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.hardware import Gpu
from jaxloss._backends.mosaic_gpu import geometry
from jaxloss._backends.mosaic_gpu.intrinsics import fast_reciprocal
from jaxloss._backends.mosaic_gpu.launch import Refs, launch
from jaxloss._backends.mosaic_gpu.tiles import RowTiles, Span, Table
from jaxloss._core.job import Job, weighed
from jaxloss._core.numerics import RECIPROCAL, padded, using
from jaxloss._core.operands import Key, Operands, Wanted

_LONG_FORMULA = 40  # Operations in its rule.


def evaluate(job: Job, operands: Operands, wanted: Wanted, gpu: Gpu) -> Operands:
    shape = operands["logits"].shape
    column_axes = geometry.column_axes(job, operands)
    if math.prod(shape[len(shape) - column_axes :]) < geometry.MIN_WIDTH:
        sums, gradients = _as_one_row(job, operands, wanted, gpu)
    else:
        sums, gradients = _stream(job, operands, wanted, column_axes, gpu)
    return {Key.LOSS: sums.sum(job.sum_axes, keepdims=True)} | gradients


def _as_one_row(job: Job, operands: Operands, wanted: Wanted, gpu: Gpu) -> tuple[Array, Operands]:
    """Rows too narrow for a tile: spell out the broadcasts, and leave the sums to XLA."""
    shape, size = operands["logits"].shape, operands["logits"].size
    operands = job.with_dense_labels(operands)

    def flat(name: str, value: Array) -> Array:
        if value.size == 1 and name != "logits":
            return value.reshape(1)
        return padded(jnp.broadcast_to(value, shape).ravel(), max(size, geometry.MIN_WIDTH))

    operands = {name: flat(name, value) for name, value in operands.items()}
    outputs = _stream(dataclasses.replace(job, sum_axes=()), operands, wanted, 1, gpu)
    return jax.tree.map(lambda output: output[:size].reshape(shape), outputs)


def _lookahead(job: Job, operands: Operands) -> int:
    """How many tiles ahead a block prefetches.

    A long formula needs two to hide its loads. With a short one, more blocks fit on a
    multiprocessor, and two would push each other's data out of the L2 cache.
    """
    dense = jax.eval_shape(job.with_dense_labels, operands)
    one = {
        k: jax.ShapeDtypeStruct((), v.dtype if v.dtype == bool else job.dtype)
        for k, v in dense.items()
    }
    return 1 + (len(jax.make_jaxpr(job.element_gradient)(one).eqns) > _LONG_FORMULA)


def _stream(
    job: Job, operands: Operands, wanted: Wanted, column_axes: int, gpu: Gpu
) -> tuple[Array, Operands]:
    """Weighted terms, summed along the rows if the job sums there, and the gradient."""
    logits = operands["logits"]
    width = math.prod(logits.shape[-column_axes:])
    cut = geometry.streaming_cut(width, logits.itemsize)
    table = Table(job, operands, column_axes, cut)
    sums_rows = any(a in job.sum_axes and logits.shape[a] > 1 for a in range(-column_axes, 0))
    lookahead = _lookahead(job, operands)

    def elementwise(index: Array, refs: Refs, outputs: Refs, _: Refs) -> None:
        tiles = RowTiles(table, refs, lax.div(index, cut.blocks), lax.rem(index, cut.blocks))
        per_row = tiles.per_row()
        keep = per_row.pop(Key.WHERE, None)
        # A row's weight waits for the row's sum, unless it must not reach a masked element.
        waits = sums_rows and not {Key.WHERE, Key.CLASS_MASK} & set(table.per_column)

        def process(span: Span) -> Array:
            tile = {name: tiles.decoded(name, tiles.fetch(name, span)) for name in table.per_column}
            if Key.INDICES in refs:
                tile["labels"] = tiles.positives(span)
            with using(RECIPROCAL, fast_reciprocal(span.layout)):
                terms = weighed(
                    job.element_terms(per_row | tile), tile if waits else per_row | tile
                )
                if "logits" in outputs:
                    tiles.store(outputs["logits"], span, job.element_gradient(per_row | tile))
            if "terms" in outputs:
                tiles.store(outputs["terms"], span, terms)
            return span.counted(terms)

        def step(index: Array, sums: Array) -> Array:
            tiles.prefetch(index + lookahead, gpu.has_bulk_copies)
            return sums + process(tiles.span(index, may_overlap=False))

        def work() -> Array:
            for ahead in range(1, min(lookahead, cut.steps)):
                tiles.prefetch(jnp.int32(ahead), gpu.has_bulk_copies)
            # Only a row's last tile overlaps its neighbour, and the others need not pay for it.
            is_last = tiles.block == cut.blocks - 1
            steps = tiles.steps - (jnp.int32(is_last) if cut.overlaps else 0)
            sums = lax.fori_loop(0, steps, step, tiles.span(0).filled(0.0))
            if cut.overlaps:
                sums = lax.cond(is_last, lambda: sums + process(tiles.span(steps)), lambda: sums)
            total = sums.sum()
            if cut.ragged:
                total += lax.cond(
                    tiles.block == 0,
                    lambda: jnp.add(*map(process, tiles.edges())).sum(),
                    lambda: jnp.float32(0),
                )
            return weighed(total, per_row) if waits else total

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
    if "logits" in wanted:
        types["logits"] = table.output(wanted["logits"])
    found = launch(elementwise, table.matrices, types, grid=grid)
    if sums_rows:
        sums = found["sums"].reshape(table.rows, -1).sum(1)
        sums = sums.reshape(table.row_shape + (1,) * column_axes)
    else:
        sums = found["terms"].reshape(logits.shape)
    return sums, {name: found[name].reshape(logits.shape) for name in wanted if name in found}
