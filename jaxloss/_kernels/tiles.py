"""Reads and writes the tiles of one row, for operands that broadcast in any way."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._job import Job, Operands
from jaxloss._kernels.geometry import LANES, LINE, UNIT, Cut, round_up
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
        self.shifted: set[str] = set()
        self.matrices = {
            name: self._matrix(name, value.reshape(math.prod(self.row_shapes[name]), -1))
            for name, value in operands.items()
        }
        dense = {name: m for name, m in self.matrices.items() if name != "positives"}
        self.per_row = [name for name, matrix in dense.items() if matrix.shape[1] == 1]
        self.per_column = [name for name, matrix in dense.items() if matrix.shape[1] > 1]

    def _matrix(self, name: str, matrix: Array) -> Array:
        rows, width = matrix.shape
        if name == "positives" or (rows == self.rows and width > 1):
            return matrix
        if name in self.bools:
            matrix = matrix.astype(jnp.int8)
        if width == 1 or not self.cut.ragged:
            return matrix
        # Rows that share this operand start at different alignments: keep a copy for each.
        self.shifted.add(name)
        vector, padded = self.cut.vector, round_up(width, UNIT)
        matrix = jnp.pad(matrix, ((0, 0), (0, padded + vector - width)))
        copies = [matrix[:, shift : shift + padded] for shift in range(vector)]
        return jnp.stack(copies, axis=1).reshape(rows * vector, padded)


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
        return {name: self.load(name, 0) for name in self.table.per_row}

    def load(self, name: str, where: Span | Any) -> Array:
        """A tile of an operand, or its element in one column."""
        ref, row = self.refs[name], self.row_of(name)
        span = where if isinstance(where, Span) else None
        start = span.start if span else where
        if name in self.table.shifted:
            shift = self._head & (self.cut.vector - 1) if span and span.vector > 1 else 0
            row, start = row * self.cut.vector + shift, start - shift
        if ref.dtype == jnp.bool_:
            shape, layout = ((span.size,), span.layout) if span else ((), None)
            return load_bools(ref, row, start, shape, layout)
        if span:
            window = ref.at[row, pl.ds(start, span.size)]
            value = plgpu.load(window, layout=span.layout, optimized=False)
        else:
            value = ref[row, start]
        return value != 0 if name in self.table.bools else self.table.job.widened(name, value)

    def store(self, ref: Any, span: Span, values: Array) -> None:
        ref[self.row, pl.ds(span.start, span.size)] = values.astype(ref.dtype)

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
