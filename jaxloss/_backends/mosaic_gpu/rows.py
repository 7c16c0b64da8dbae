"""Runs a row formula on a row held in shared memory: one read, one write.

A long row is split over several blocks, which exchange their maxima and sums through a
mailbox. Many short rows go to `short_rows` instead.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.hardware import Gpu
from jaxloss._backends.mosaic_gpu import geometry, short_rows
from jaxloss._backends.mosaic_gpu.cluster import ClusterMailbox
from jaxloss._backends.mosaic_gpu.intrinsics import wait_for_copies
from jaxloss._backends.mosaic_gpu.launch import Refs, launch
from jaxloss._backends.mosaic_gpu.mailbox import Mailbox, Reduction
from jaxloss._backends.mosaic_gpu.tiles import RowTiles, Span, Table
from jaxloss._core.formula import Row, Tile
from jaxloss._core.job import Job
from jaxloss._core.numerics import lowest, padded, round_up
from jaxloss._core.operands import Key, Operands, Wanted
from jaxloss._core.sparse_labels import added_by_labels, listed_tile, put_listed

_LISTED, _MAIL = "gradient of the listed classes", "mail"
_MAXIMUM = Reduction(jnp.maximum, jnp.max, lowest(jnp.float32))
_SUM = Reduction(jnp.add, jnp.sum, 0.0)


def evaluate(job: Job, operands: Operands, wanted: Wanted, gpu: Gpu) -> Operands:
    gradients = {name: dtype for name, dtype in wanted.items() if name in operands}
    axis, classes = job.class_axis, operands["logits"].shape[job.class_axis]
    if team := geometry.short_rows_team(job, operands, gpu):
        found = short_rows.terms_and_gradients(
            job, job.with_dense_labels(operands), gradients, team
        )
    else:
        last = dataclasses.replace(job, class_axis=-1)
        moved = {name: jnp.moveaxis(value, axis, -1) for name, value in operands.items()}
        found = _launch(last, _padded(last, moved), gradients, classes, gpu)
        found = {name: jnp.moveaxis(value, -1, axis) for name, value in found.items()}
    return found | {Key.LOSS: found[Key.LOSS].sum(job.sum_axes, keepdims=True)}


def _padded(job: Job, operands: Operands) -> Operands:
    """Widens rows that are too narrow for a tile with masked classes."""
    shape = operands["logits"].shape
    if shape[-1] >= geometry.MIN_WIDTH:
        return operands
    operands = {Key.CLASS_MASK: jnp.ones((1,) * (len(shape) - 1) + shape[-1:], bool)} | operands
    return {
        k: padded(v, *v.shape[:-1], geometry.MIN_WIDTH) if job.in_tile(k) else v
        for k, v in operands.items()
    }


def _launch(job: Job, operands: Operands, wanted: Wanted, classes: int, gpu: Gpu) -> Operands:
    shape = operands["logits"].shape
    cut = geometry.row_cut(job, operands, gpu)
    assert cut is not None
    operands = operands | _listed(job, operands, classes)
    table = Table(job, operands, 1, cut)
    staged, values = geometry.staged(job, operands), (Key.LOSS, *job.statistics)

    # A row's blocks make a cluster, or else lie apart in the grid.
    cluster, apart = (cut.blocks, 1) if cut.blocks <= gpu.max_cluster else (1, cut.blocks)

    def rows(index: Array, refs: Refs, outputs: Refs, scratch: Refs) -> None:
        block = lax.axis_index("block") if cluster > 1 else 0
        if apart > 1:
            index, block = lax.div(index, apart), lax.rem(index, apart)
        tiles = RowTiles(table, refs, index, block)
        per_row = tiles.per_row()
        keep = per_row.pop(Key.WHERE, None)

        def work() -> Operands:
            row = _ResidentRow(tiles, {name: scratch[name] for name in staged}, classes)
            if apart > 1:
                row.mailbox = Mailbox(outputs[_MAIL], index, tiles.block)
            elif cluster > 1:  # It waits for the other blocks, while the row is on its way.
                row.mailbox = ClusterMailbox(scratch, tiles.block)
            found, gradients = job.row_terms(row, per_row)
            if wanted:
                row.write({name: outputs[name] for name in wanted}, gradients)
            for name in wanted.keys() & {"logits"} if Key.INDICES in refs else ():
                for span, tile in row.listed():
                    outputs[_LISTED][index, pl.ds(span.start, span.size)] = gradients(tile)[name]
            return found

        def skip() -> Operands:
            for name in sorted(wanted):
                tiles.clear(outputs[name])
            return dict.fromkeys(values, jnp.float32(0))

        for name, value in (work() if keep is None else lax.cond(keep, work, skip)).items():
            outputs[name][index] = value

    types: Refs = dict.fromkeys(values, jax.ShapeDtypeStruct((table.rows,), job.dtype))
    types |= {name: table.output(dtype) for name, dtype in wanted.items()}
    if Key.INDICES in operands and wanted:
        types[_LISTED] = jax.ShapeDtypeStruct(
            (table.rows, operands[Key.INDICES].shape[-1]), job.dtype
        )
    types |= {_MAIL: Mailbox.empty(table.rows, apart)} if apart > 1 else {}
    scratch: Refs = {name: plgpu.SMEM((cut.length,), operands[name].dtype) for name in staged}
    scratch |= ClusterMailbox.scratch(cluster) if cluster > 1 else {}
    grid = table.rows * apart
    found = launch(rows, table.matrices, types, grid=grid, scratch=scratch, cluster=cluster)
    found.pop(_MAIL, None)
    found = {name: value.reshape(*shape[:-1], -1) for name, value in found.items()}
    if _LISTED in found:
        columns = jnp.where(operands.get(Key.WHERE, True), operands[Key.INDICES], -1)
        listed = found.pop(_LISTED).astype(wanted["logits"])
        found["logits"] = put_listed(found["logits"], columns, listed)
    return {name: value[..., :classes] for name, value in found.items()}


def _listed(job: Job, operands: Operands, classes: int) -> Operands:
    """`SparseLabels` as whole tiles of their own, which list each class once, and its operands."""
    if Key.INDICES not in operands:
        return {}
    arrays = {name: value for name, value in operands.items() if job.in_tile(name)}
    values = operands[Key.VALUES].astype(job.dtype)
    tile = listed_tile(operands[Key.INDICES], values, arrays, classes)
    shape = *tile["column"].shape[:-1], round_up(values.shape[-1], geometry.LANES)
    parts = {Key.VALUES: tile["labels"]} | {f"labels.{name}": tile[name] for name in arrays}
    parts = {name: padded(value.astype(job.dtype), *shape) for name, value in parts.items()}
    return parts | {Key.INDICES: padded(tile["column"] + 1, *shape) - 1}


class _ResidentRow(Row):
    """A `Row` whose interior is copied to shared memory, and whose edges sit in registers."""

    mailbox: Mailbox | ClusterMailbox | None = None  # If other blocks hold some of it.

    def __init__(self, tiles: RowTiles, held: Refs, classes: int):
        self._tiles, self._held = tiles, held
        self.names, self.size = frozenset(tiles.table.per_column), classes
        for name, ref in held.items():
            tiles.start_copy(name, ref)
        self._edges = [(span, self._tile(span)) for span in tiles.edges()]
        self._arrived = False

    def max(self, of: Callable[[Tile], Operands]) -> Operands:
        return self._reduce(lambda _, tile: of(tile), _MAXIMUM)

    def sum(self, of: Callable[[Tile], Operands]) -> Operands:
        found = self._reduce(lambda span, tile: jax.tree.map(span.counted, of(tile)), _SUM)
        for span, tile in self.listed():
            for name, value in added_by_labels(of, tile, span.filled(0.0)).items():
                found[name] += value.sum()
        return found

    def listed(self) -> list[tuple[Span, Tile]]:
        """The tiles of `SparseLabels`. All other tiles have labels of 0."""
        refs, found = self._tiles.refs, []
        for start in range(
            0, refs[Key.INDICES].shape[1] if Key.INDICES in refs else 0, geometry.LANES
        ):
            span = Span(start, geometry.LANES, 1)
            parts = {"column": Key.INDICES, "labels": Key.VALUES} | {
                k: f"labels.{k}" for k in self.names
            }
            windows = {
                k: refs[v].at[self._tiles.row, pl.ds(start, span.size)] for k, v in parts.items()
            }
            tile = {
                k: plgpu.load(v, layout=span.layout, optimized=False) for k, v in windows.items()
            }
            found.append((span, tile | {k: tile[k] != 0 for k in tile.keys() & {Key.CLASS_MASK}}))
        return found

    def at(self, index: Array) -> Tile:
        column = jnp.minimum(jnp.maximum(index, 0), self.size - 1)
        return {name: self._tiles.element(name, column) for name in sorted(self.names)}

    def write(self, destinations: Refs, of: Callable[[Tile], Operands]) -> None:
        def write_tile(span: Span, tile: Tile) -> None:
            values = of(tile)
            for name, ref in destinations.items():
                self._tiles.store(ref, span, values[name])

        pl.loop(0, self._tiles.steps)(lambda step: write_tile(*self._step(step)))
        for span, tile in self._edges:
            pl.when(self._tiles.block == 0)(functools.partial(write_tile, span, tile))

    def _reduce(self, of: Callable, how: Reduction) -> Operands:
        combine, collapse, start = how
        if not self._arrived:
            wait_for_copies()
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
        return self.mailbox.reduce(found, how) if self.mailbox else found

    def _step(self, step: Any) -> tuple[Span, Tile]:
        span = self._tiles.span(step)
        # The mask changes nothing, but proves to the compiler that wide loads are aligned.
        window = pl.ds((span.start - self._tiles.start) & -geometry.LINE, span.size)
        held = {k: plgpu.load(ref.at[window], layout=span.layout) for k, ref in self._held.items()}
        return span, self._tile(span, held)

    def _tile(self, span: Span, held: Operands | None = None) -> Tile:
        stored = dict(held or {})
        stored |= {
            name: self._tiles.fetch(name, span) for name in sorted(self.names - stored.keys())
        }
        tile = {name: self._tiles.decoded(name, value) for name, value in stored.items()}
        if Key.INDICES in self._tiles.refs:
            tile["labels"] = span.filled(0.0)
        return tile | {"column": span.columns()}
