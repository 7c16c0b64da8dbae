"""Reads and writes the tiles of one row, for operands that broadcast in any way."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._job import Job, Operands
from jaxloss._kernels.geometry import LANES, LINE, Cut
from jaxloss._kernels.intrinsics import load_bools
from jaxloss._kernels.launch import Refs, filled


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
        self.row_shape = operands["predictions"].shape[:-column_axes]
        self.rows = math.prod(self.row_shape)
        self.row_shapes = {name: value.shape[:-column_axes] for name, value in operands.items()}
        self.bools = {name for name, value in operands.items() if value.dtype == jnp.bool_}
        self.per_row, self.per_column = [], []
        self.matrices: Operands = {}
        for name, value in operands.items():
            matrix = value.reshape(math.prod(self.row_shapes[name]), -1)
            if name != "positives":
                (self.per_row if matrix.shape[1] == 1 else self.per_column).append(name)
            if name in self.bools and matrix.size < self.rows * cut.width:
                matrix = matrix.astype(jnp.int8)
            self.matrices[name] = matrix
        for name in self.per_column:
            self.matrices[name] = self.matrices[name].reshape(self.storage(len(self.matrices[name])))

    def storage(self, rows: int) -> tuple[int, ...]:
        """Ragged rows are laid end to end: only then can the compiler see a tile's alignment."""
        return (rows * self.cut.width,) if self.cut.ragged else (rows, self.cut.width)

    def output(self, dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.storage(self.rows), dtype)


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

    def span(self, step: Any) -> Span:
        cut = self.cut
        first = self._first + step * cut.tile
        if not cut.overlaps:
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
        return {name: self._decoded(name, value) for name, value in found.items()}

    def load(self, name: str, span: Span) -> Array:
        ref, (*row, start) = self.refs[name], self._locate(self.row_of(name), span.start, span)
        if ref.dtype == jnp.bool_:
            return load_bools(ref, (*row, start), (span.size,), span.layout)
        window = ref.at[*row, pl.ds(start, span.size)]
        return self._decoded(name, plgpu.load(window, layout=span.layout, optimized=False))

    def element(self, name: str, column: Array) -> Array:
        ref, position = self.refs[name], self._locate(self.row_of(name), column)
        if ref.dtype == jnp.bool_:
            return load_bools(ref, position, (), None)
        return self._decoded(name, ref[position])

    def window(self, ref: Any, span: Span) -> Any:
        """The part of a full-sized operand or output that `span` covers."""
        *row, start = self._locate(self.row, span.start, span)
        return ref.at[*row, pl.ds(start, span.size)]

    def store(self, ref: Any, span: Span, values: Array) -> None:
        self.window(ref, span)[...] = values.astype(ref.dtype)

    def _locate(self, row: Any, column: Any, span: Span | None = None) -> tuple[Any, ...]:
        if not self.cut.ragged:
            return row, column
        offset = row * self.cut.width + column
        # The mask changes nothing, but proves the alignment. An operand that rows share
        # has no such alignment, and is read from cache one element at a time.
        aligned = span is not None and span.vector > 1 and row is self.row
        return (offset & -LINE if aligned else offset,)

    def _decoded(self, name: str, value: Array) -> Array:
        return value != 0 if name in self.table.bools else self.table.job.widened(name, value)

    def clear(self, ref: Any) -> None:
        """Writes zeros over this block's share of a masked row."""

        def clear_span(span: Span) -> None:
            self.store(ref, span, span.filled(0.0, ref.dtype))

        pl.loop(0, self.steps)(lambda step: clear_span(self.span(step)))
        for edge in self.edges():
            clear_span(edge)


def cotangent(per_row: Operands) -> Array:
    """What one row's slopes are multiplied by, given that its sum has a cotangent of 1."""
    factors = [per_row[name] for name in ("scale", "weights", "poison") if name in per_row]
    return math.prod(factors, start=jnp.float32(1))
