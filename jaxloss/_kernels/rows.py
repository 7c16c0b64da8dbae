"""Runs a row formula on a row held in shared memory: one read, one write.

A long row is split over the blocks of a cluster, which exchange their maxima and sums
through each other's shared memory. Many short rows go to `short_rows` instead.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._formulas.row import PER_CLASS, Row, Tile, lowest
from jaxloss._job import Job, Operands, formula_operands, scaled, slope_dtype, weigh
from jaxloss._kernels import geometry, short_rows
from jaxloss._kernels.cluster import Mailbox
from jaxloss._kernels.launch import Refs, launch
from jaxloss._kernels.tiles import RowTiles, Span, Table, cotangent


def evaluate(job: Job, operands: Operands, wanted: frozenset[str]) -> tuple[Array, Operands]:
    axis = job.class_axis
    assert axis is not None
    moved = {name: jnp.moveaxis(value, axis, -1) for name, value in operands.items()}
    if size := geometry.short_rows_a_block(moved):
        terms, slopes = short_rows.terms_and_slopes(job, moved, wanted, size)
    else:
        terms, slopes = _launch(job, _padded(moved), wanted, moved["predictions"].shape[-1])
    sums = jnp.moveaxis(terms, -1, axis).sum(job.sum_axes, keepdims=True)
    return scaled(sums, operands), {k: jnp.moveaxis(v, -1, axis) for k, v in slopes.items()}


def _padded(operands: Operands) -> Operands:
    """Widens rows that are too narrow for a tile with masked classes."""
    shape = operands["predictions"].shape
    if shape[-1] >= geometry.MIN_WIDTH:
        return operands
    operands = {"class_mask": jnp.ones((1,) * (len(shape) - 1) + shape[-1:], bool)} | operands
    padding = [(0, 0)] * (len(shape) - 1) + [(0, geometry.MIN_WIDTH - shape[-1])]
    return {k: jnp.pad(v, padding) if k in PER_CLASS else v for k, v in operands.items()}


def _launch(
    job: Job, operands: Operands, wanted: frozenset[str], classes: int
) -> tuple[Array, Operands]:
    shape = operands["predictions"].shape
    cut = geometry.row_cut(operands, -1)
    assert cut is not None
    table = Table(job, operands, 1, cut)
    staged = geometry.staged(operands)

    def rows(index: Array, refs: Refs, outputs: Refs, scratch: Refs) -> None:
        tiles = RowTiles(table, refs, index, lax.axis_index("block") if cut.blocks > 1 else 0)
        per_row = tiles.per_row()
        keep = per_row.pop("where", None)

        def work() -> Array:
            row = _ResidentRow(tiles, scratch, staged, classes)
            term, slopes = job.formula(row, **formula_operands(per_row))
            if wanted:
                of_tile = slopes(cotangent(per_row))
                row.write({name: (outputs[name], of_tile[name]) for name in sorted(wanted)})
            return weigh(term, per_row)

        def skip() -> Array:
            for name in sorted(wanted):
                tiles.clear(outputs[name])
            return jnp.float32(0)

        outputs["terms"][index] = work() if keep is None else lax.cond(keep, work, skip)

    types = {"terms": jax.ShapeDtypeStruct((table.rows,), job.dtype)}
    for name in sorted(wanted):
        types[name] = table.output(slope_dtype(operands[name].dtype))
    scratch: Refs = {name: plgpu.SMEM((cut.length,), operands[name].dtype) for name in staged}
    scratch["loaded"] = plgpu.Barrier(num_arrivals=len(staged))
    if cut.blocks > 1:
        scratch |= Mailbox.scratch(cut.blocks)
    found = launch(
        rows, table.matrices, types, grid=table.rows, scratch=scratch, cluster=cut.blocks
    )
    terms = found.pop("terms").reshape(*shape[:-1], 1)
    return terms, {name: slope.reshape(shape)[..., :classes] for name, slope in found.items()}


class _ResidentRow(Row):
    """A `Row` whose interior is copied to shared memory, and whose edges sit in registers."""

    shuns_selects = True

    def __init__(self, tiles: RowTiles, scratch: Refs, staged: list[str], classes: int):
        self._tiles, self._scratch, self._staged = tiles, scratch, staged
        self.names, self.size = frozenset(tiles.table.per_column), classes
        share = Span(tiles.start, tiles.cut.length, tiles.cut.vector)
        for name in staged:
            plgpu.copy_gmem_to_smem(
                tiles.window(tiles.refs[name], share),
                scratch[name],
                scratch["loaded"],
                oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
            )
        self._edges = [(span, self._tile(span)) for span in tiles.edges()]
        self._arrived = False
        self._mailbox = Mailbox(scratch, tiles.block) if tiles.cut.blocks > 1 else None

    def max(self, of: Callable[[Tile], Operands]) -> Operands:
        return self._reduce(lambda _, tile: of(tile), jnp.maximum, jnp.max, lowest(jnp.float32))

    def sum(self, of: Callable[[Tile], Operands]) -> Operands:
        return self._reduce(
            lambda span, tile: jax.tree.map(span.counted, of(tile)), jnp.add, jnp.sum, 0.0
        )

    def at(self, index: Array) -> Tile:
        column = jnp.minimum(jnp.maximum(index, 0), self.size - 1)
        return {name: self._tiles.element(name, column) for name in sorted(self.names)}

    def write(self, outputs: dict[str, tuple[Any, Callable[[Tile], Array]]]) -> None:
        def write_tile(span: Span, tile: Tile) -> None:
            for ref, of_tile in outputs.values():
                self._tiles.store(ref, span, of_tile(tile))

        pl.loop(0, self._tiles.steps)(lambda step: write_tile(*self._step(step)))
        for span, tile in self._edges:
            pl.when(self._tiles.block == 0)(functools.partial(write_tile, span, tile))

    def _reduce(
        self, of: Callable, combine: Callable, collapse: Callable, start: float
    ) -> Operands:
        if not self._arrived:
            plgpu.barrier_wait(self._scratch["loaded"])
            self._arrived = True

        def step(index: Array, carried: Operands) -> Operands:
            return jax.tree.map(combine, carried, of(*self._step(index)))

        # The loop's carry is shaped like a tile's values; their loads are dead code.
        span, tile = self._step(0)
        found = {name: span.filled(start) for name in of(span, tile)}
        found = lax.fori_loop(0, self._tiles.steps, step, found)
        found = jax.tree.map(collapse, found)
        if self._edges:
            edges = jax.tree.map(
                lambda a, b: collapse(combine(a, b)), *(of(*e) for e in self._edges)
            )
            owned = self._tiles.block == 0
            found = jax.tree.map(lambda a, b: combine(a, jnp.where(owned, b, start)), found, edges)
        return self._mailbox.reduce(found, combine) if self._mailbox else found

    def _step(self, step: Any) -> tuple[Span, Tile]:
        span = self._tiles.span(step)
        # The mask changes nothing, but proves to the compiler that wide loads are aligned.
        window = pl.ds((span.start - self._tiles.start) & -geometry.LINE, span.size)
        held = {
            name: plgpu.load(self._scratch[name].at[window], layout=span.layout)
            for name in self._staged
        }
        return span, self._tile(span, held)

    def _tile(self, span: Span, held: Operands | None = None) -> Tile:
        stored = dict(held or {})
        stored |= {
            name: self._tiles.fetch(name, span) for name in sorted(self.names - stored.keys())
        }
        tile = {name: self._tiles.decoded(name, value) for name, value in stored.items()}
        return tile | {"column": span.columns()}
