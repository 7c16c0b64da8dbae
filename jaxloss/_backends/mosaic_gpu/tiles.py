"""Reads and writes the tiles of one row, for operands that broadcast in any way."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.mosaic_gpu.geometry import LANES, LINE, Cut
from jaxloss._backends.mosaic_gpu.intrinsics import load_bytes, prefetch, start_copy
from jaxloss._backends.mosaic_gpu.launch import Refs, filled
from jaxloss._core.job import Job
from jaxloss._core.numerics import ceil_div, padded, round_up
from jaxloss._core.operands import Key, Operands
from jaxloss._core.sparse_labels import dense

_FEW_SLOTS, _BUCKET, _STARTS = 8, 1024, "labels.starts"


@dataclasses.dataclass(frozen=True)
class Span:
    """Where a tile lies in its row, and which columns no other tile counts."""

    start: Any
    size: int
    vector: int
    # Counted columns are those from `first` on, or those below `stop`.
    first: Any = None
    stop: Any = None

    @property
    def layout(self) -> Any:
        return plgpu.Layout.WG_STRIDED((self.size,), vec_size=self.vector)

    def columns(self) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, (self.size,), 0, layout=self.layout) + self.start

    def filled(self, value: float, dtype: Any = jnp.float32) -> Array:
        return filled((self.size,), value, self.layout, dtype)

    def counted(self, values: Array) -> Array:
        if self.first is not None:
            return jnp.where(self.columns() >= self.first, values, 0.0)
        if self.stop is not None:
            return jnp.where(self.columns() < self.stop, values, 0.0)
        return values


class Table:
    """The operands as matrices with one row, or one value, for each row of the loss."""

    def __init__(self, job: Job, operands: Operands, column_axes: int, cut: Cut):
        self.job, self.cut = job, cut
        operands = operands if job.by_row else operands | _sorted_labels(operands, cut.width)
        self.row_shape = operands["logits"].shape[:-column_axes]
        self.rows = math.prod(self.row_shape)
        self.row_shapes = {name: value.shape[:-column_axes] for name, value in operands.items()}
        self.bools = {name for name, value in operands.items() if value.dtype == jnp.bool_}
        self.per_row: list[str] = []
        self.per_column: list[str] = []
        self.matrices: Operands = {}
        for name, value in operands.items():
            matrix = value.reshape(math.prod(self.row_shapes[name]), -1)
            if not name.startswith("labels."):
                (self.per_row if matrix.shape[1] == 1 else self.per_column).append(name)
            if name in self.bools and matrix.size < self.rows * cut.width:
                matrix = matrix.astype(jnp.int8)
            self.matrices[name] = matrix
        self.shared = {name for name in self.per_column if len(self.matrices[name]) < self.rows}
        for name in self.per_column:
            matrix = self.matrices[name]
            if cut.ragged and name in self.shared:
                self.matrices[name] = _at_every_alignment(matrix, cut).ravel()
            else:
                self.matrices[name] = matrix.reshape(self.storage(len(matrix)))

    def storage(self, rows: int) -> tuple[int, ...]:
        """Ragged rows are laid end to end: only then can the compiler see a tile's alignment."""
        return (rows * self.cut.width,) if self.cut.ragged else (rows, self.cut.width)

    def output(self, dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.storage(self.rows), dtype)


def _sorted_labels(operands: Operands, width: int) -> Operands:
    """`Positives` with many slots, sorted, and the slot at which each bucket of classes starts."""
    if Key.INDICES not in operands or operands[Key.INDICES].shape[-1] <= _FEW_SLOTS:
        return {}
    indices = jnp.sort(operands[Key.INDICES])
    buckets = jnp.clip(indices // _BUCKET + 1, 0)
    counts = dense(buckets, jnp.ones_like(buckets), ceil_div(width, _BUCKET) + 1)
    return {Key.INDICES: indices, _STARTS: counts.cumsum(-1)}


def _at_every_alignment(matrix: Array, cut: Cut) -> Array:
    """Ragged rows that share an operand meet it at different offsets: keep a copy for each."""
    width = round_up(cut.width, LINE)
    matrix = padded(matrix, len(matrix), width + cut.vector)
    return jnp.stack([matrix[:, shift : shift + width] for shift in range(cut.vector)], axis=1)


class RowTiles:
    """One block's share of one row."""

    def __init__(self, table: Table, refs: Refs, row: Array, block: Any):
        self.table, self.refs, self.row, self.block = table, refs, row, block
        cut = self.cut = table.cut
        self._head = (-(row & (LINE - 1)) * (cut.width % LINE)) & (LINE - 1) if cut.ragged else 0
        self._end = self._head + cut.interior
        self._first = self._head + block * (cut.steps * cut.tile)
        # The `cut.length` columns from here hold all of this block's tiles.
        self.start = jnp.minimum(self._first, self._end - cut.length)
        even = cut.tiles % cut.steps == 0
        self.steps = cut.steps if even else jnp.minimum(cut.steps, cut.tiles - block * cut.steps)

    def span(self, step: Any, may_overlap: bool = True) -> Span:
        cut = self.cut
        first = self._first + step * cut.tile
        if not (cut.overlaps and may_overlap):
            return Span(first, cut.tile, cut.vector)
        return Span(jnp.minimum(first, self._end - cut.tile), cut.tile, cut.vector, first)

    def edges(self) -> list[Span]:
        """The columns on either side of the interior. They belong to block 0."""
        if not self.cut.ragged:
            return []
        return [
            Span(0, LANES, 1, stop=self._head),
            Span(self.cut.width - LANES, LANES, 1, first=self._end),
        ]

    def row_of(self, name: str) -> Any:
        """The row of operand `name` that this row of the loss broadcasts from."""
        shape = self.table.row_shapes[name]
        if shape == self.table.row_shape:
            return self.row
        index: Any = 0
        for axis, size in enumerate(shape):
            if size > 1:
                stride = math.prod(self.table.row_shape[axis + 1 :])
                index = index * size + lax.rem(lax.div(self.row, stride), size)
        return index

    def per_row(self) -> Operands:
        found = {name: self.refs[name][self.row_of(name), 0] for name in self.table.per_row}
        return {name: self.decoded(name, value) for name, value in found.items()}

    def fetch(self, name: str, span: Span) -> Array:
        """A tile as it is stored."""
        ref, position = self.refs[name], self._locate(name, span.start, span.vector)
        if ref.dtype == jnp.bool_:
            return load_bytes(ref, position, (span.size,), span.layout)
        return plgpu.load(_window(ref, position, span), layout=span.layout, optimized=False)

    def positives(self, span: Span) -> Array:
        """A tile of labels. Only the indices that fall inside it cost work for each element."""
        row, stop = self.row_of(Key.INDICES), span.start + span.size
        bounds: list[Any] = [0, self.refs[Key.INDICES].shape[1]]
        if _STARTS in self.refs:
            ends = jnp.int32(span.start), jnp.int32(stop + _BUCKET - 1)
            bounds = [self.refs[_STARTS][row, lax.div(end, _BUCKET)] for end in ends]

        def visit(slot: Array, labels: Array) -> Array:
            index = self.refs[Key.INDICES][row, slot]
            is_inside = (index >= span.start) & (index < stop)
            return lax.cond(
                is_inside, lambda: jnp.where(span.columns() == index, 1.0, labels), lambda: labels
            )

        return lax.fori_loop(bounds[0], bounds[1], visit, span.filled(0.0)) != 0

    def prefetch(self, step: Any, in_bulk: bool) -> None:
        """Starts a later tile on its way, so that memory does not wait for the arithmetic."""

        @pl.when(step < self.steps)
        def _() -> None:
            span = self.span(step)
            for name in self.table.per_column:
                if name not in self.table.shared:
                    prefetch(self.refs[name], self._locate(name, span.start, 1), span.size, in_bulk)

    def start_copy(self, name: str, held: Any) -> None:
        """Of this block's share of a full-sized operand, to shared memory."""
        start_copy(self.refs[name], self._locate(name, self.start, 1), held)

    def element(self, name: str, column: Array) -> Array:
        ref, position = self.refs[name], self._locate(name, column, 1)
        is_bool = ref.dtype == jnp.bool_
        return self.decoded(name, load_bytes(ref, position, (), None) if is_bool else ref[position])

    def decoded(self, name: str, value: Array) -> Array:
        return self.table.job.decoded(name, value != 0 if name in self.table.bools else value)

    def store(self, ref: Any, span: Span, values: Array) -> None:
        position = self._locate("logits", span.start, span.vector)
        _window(ref, position, span)[...] = values.astype(ref.dtype)

    def _locate(self, name: str, column: Any, vector: int) -> tuple[Any, ...]:
        cut, row = self.cut, self.row_of(name)
        if not cut.ragged:
            return row, column
        if name in self.table.shared:
            shift = self._head & (vector - 1)
            offset = (row * cut.vector + shift) * round_up(cut.width, LINE) + column - shift
        else:
            offset = row * cut.width + column
        return (offset & -vector,)  # The mask changes nothing, but proves the alignment.

    def clear(self, ref: Any) -> None:
        """Writes zeros over this block's share of a masked row."""

        def clear_span(span: Span) -> None:
            self.store(ref, span, span.filled(0.0, ref.dtype))

        pl.loop(0, self.steps)(lambda step: clear_span(self.span(step)))
        for edge in self.edges():
            clear_span(edge)


def _window(ref: Any, position: tuple[Any, ...], span: Span) -> Any:
    return ref.at[*position[:-1], pl.ds(position[-1], span.size)]
