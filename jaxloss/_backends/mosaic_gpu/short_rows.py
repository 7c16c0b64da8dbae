"""Runs a row formula on many short rows, one or a few threads to a row: one read, one write.

A block copies its rows to shared memory, where each thread can walk its own. A tile is one
class of every row in the block, so maxima and sums need little exchange between threads.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.mosaic_gpu import geometry
from jaxloss._backends.mosaic_gpu.geometry import LANES, Team
from jaxloss._backends.mosaic_gpu.intrinsics import (
    exchanged,
    gather,
    scatter,
    start_copy,
    synchronise_warpgroup,
    wait_for_copies,
)
from jaxloss._backends.mosaic_gpu.launch import Refs, launch
from jaxloss._backends.mosaic_gpu.tiles import Span
from jaxloss._core.formula import Row, Tile
from jaxloss._core.job import Job
from jaxloss._core.numerics import ceil_div, lowest
from jaxloss._core.operands import Key, Operands, Shape, Wanted

_BANKS = 32  # Of four bytes each, and as many threads in a warp.
_LOADS = 24  # How many a thread starts before it waits for one.


def terms_and_gradients(job: Job, operands: Operands, wanted: Wanted, team: Team) -> Operands:
    """If the job sums all terms, each block sums its own."""
    shape, axis = operands["logits"].shape, job.class_axis
    terms = tuple(1 if a == axis else shape[a] for a in range(-len(shape), 0))
    count, size = math.prod(terms), LANES * team.repeats // team.lanes
    flat = {name: _flattened(value, terms, axis) for name, value in operands.items()}
    staged, blocks = geometry.staged(job, operands), ceil_div(count, size)
    is_total = len(job.sum_axes) == len(shape)

    def short_rows(index: Array, refs: Refs, outputs: Refs, scratch: Refs) -> None:
        kind = _PackedRows if team.is_packed else _StridedRows
        row = kind(job, team, shape, index * size, refs, scratch)
        per_row = row.per_row()
        row.load()
        found, gradients = job.row_terms(row, per_row)
        if wanted:
            row.write({name: outputs[name] for name in wanted}, gradients)
        if is_total:
            outputs[Key.LOSS][index] = row.counted(found.pop(Key.LOSS)).sum()
        for name, values in found.items():
            scatter(outputs[name], row.number, values, row.threads.layout)

    per_example = [*job.statistics] if is_total else [Key.LOSS, *job.statistics]
    types: Refs = {Key.LOSS: jax.ShapeDtypeStruct((blocks,), job.dtype)}
    types |= dict.fromkeys(per_example, jax.ShapeDtypeStruct((blocks * size,), job.dtype))
    types |= {name: jax.ShapeDtypeStruct(flat[name].shape, flat[name].dtype) for name in wanted}
    held = LANES * team.repeats * ceil_div(shape[axis], team.lanes)
    scratch = {name: plgpu.SMEM((held,), flat[name].dtype) for name in staged}
    found = launch(short_rows, flat, types, grid=blocks, scratch=scratch)
    found |= {name: found[name][:count] for name in per_example}
    shapes = {Key.LOSS: (-1, *[1] * (len(shape) - 1))} | dict.fromkeys(per_example, terms)
    return {name: value.reshape(shapes.get(name, shape)) for name, value in found.items()}


def _flattened(value: Array, terms: Shape, axis: int) -> Array:
    """Laid end to end, for every example or else for just one."""
    if value.size != value.shape[axis]:
        value = jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, terms))
    return value.ravel()


class _Rows(Row):
    """A `Row` whose per-row values are vectors, with an element for each thread of the block.

    Threads past the last row, or past the last class, repeat it and so stay in bounds.
    """

    def __init__(self, job: Job, team: Team, shape: Shape, first: Array, refs: Refs, held: Refs):
        self._job, self._first, self._refs, self._held = job, first, refs, held
        self.names, self.size = frozenset(filter(job.in_tile, refs)), shape[job.class_axis]
        self._count = math.prod(shape) // self.size
        self.threads = Span(0, LANES * team.repeats, 1)
        self._layout, self._thread = self.threads.layout, self.threads.columns()
        self._lanes, self._lane = team.lanes, self._thread & (team.lanes - 1)
        self._steps = ceil_div(self.size, team.lanes)
        self.number = (self._thread >> team.lanes.bit_length() - 1) + first
        self._example = jnp.minimum(self.number, self._count - 1)
        # Where the row starts, and how far apart its classes are.
        self._start = self._example * self.size
        self._stride = math.prod(shape[job.class_axis :]) // self.size
        if self._stride > 1:
            self._start -= lax.rem(self._example, self._stride) * (self.size - 1)

    def per_row(self) -> Operands:
        def fetch(ref: Any) -> Array:
            places = self._example if ref.shape[0] > 1 else self.threads.filled(0, jnp.int32)
            return gather(ref, places, self._layout)

        names = sorted(self._refs.keys() - self.names)
        return {name: self._decoded(name, fetch(self._refs[name])) for name in names}

    def counted(self, terms: Array) -> Array:
        return jnp.where((self.number < self._count) & (self._lane == 0), terms, 0.0)

    def max(self, of: Callable[[Tile], Operands]) -> Operands:
        return self._reduce(lambda step: of(self._step(step)), jnp.maximum, lowest(jnp.float32))

    def sum(self, of: Callable[[Tile], Operands]) -> Operands:
        def once(step: Array) -> Operands:
            found, is_new = of(self._step(step)), self._lane + step * self._lanes < self.size
            is_ragged = self.size % self._lanes
            return {k: jnp.where(is_new, v, 0.0) for k, v in found.items()} if is_ragged else found

        return self._reduce(once, jnp.add, 0.0)

    def at(self, index: Array) -> Tile:
        column = jnp.minimum(jnp.maximum(index, 0), self.size - 1)
        return self._tile(column, self._place_of(column))

    def _place_of(self, column: Array) -> Array | None:
        """Where a class of this thread's row lies in shared memory, if the thread may read it."""
        raise NotImplementedError

    def _step(self, step: Any) -> Tile:
        """The classes that the threads visit in one step of a sweep."""
        raise NotImplementedError

    def _reduce(self, of: Callable[[Any], Operands], combine: Callable, start: float) -> Operands:
        # The loop's carry is named like a tile's values; their loads are dead code.
        found = {name: self.threads.filled(start) for name in of(0)}
        found = lax.fori_loop(0, self._steps, lambda i, c: jax.tree.map(combine, c, of(i)), found)
        for bit in range(self._lanes.bit_length() - 1):
            found = {k: combine(v, exchanged(v, 1 << bit, self._layout)) for k, v in found.items()}
        return found

    def _tile(self, column: Array, place: Array | None) -> Tile:
        def fetch(name: str) -> Array:
            if name in self._held and place is not None:
                return gather(self._held[name], place, self._layout)
            ref = self._refs[name]
            places = column if ref.shape[0] == self.size else self._start + column * self._stride
            return gather(ref, places, self._layout)

        tile = {name: self._decoded(name, fetch(name)) for name in sorted(self.names)}
        return tile | {"column": column}

    def _decoded(self, name: str, value: Array) -> Array:
        return self._job.decoded(name, value != 0 if self._refs[name].dtype == jnp.bool_ else value)


class _StridedRows(_Rows):
    """Neighbouring threads read neighbouring elements, and each keeps its own."""

    def load(self) -> None:
        rounds = ceil_div(self._steps, _LOADS)
        each = ceil_div(self._steps, rounds)

        @pl.loop(0, rounds)
        def _round(turn: Array) -> None:
            first = jnp.minimum(turn * each, self._steps - each)
            for name, held in self._held.items():
                places = (self._global(first + i) for i in range(each))
                found = [gather(self._refs[name], place, self._layout) for place in places]
                for i, values in enumerate(found):
                    scatter(held, self._thread + (first + i) * LANES, values, self._layout)

    def write(self, destinations: Refs, of: Callable[[Tile], Operands]) -> None:
        @pl.loop(0, self._steps)
        def _(step: Array) -> None:
            values = of(self._step(step))
            for name, ref in destinations.items():
                scatter(ref, self._global(step), values[name].astype(ref.dtype), self._layout)

    def _place_of(self, column: Array) -> Array | None:
        return self._thread + column * LANES if self._lanes == 1 else None

    def _step(self, step: Any) -> Tile:
        return self._tile(self._column(step), self._thread + step * LANES)

    def _column(self, step: Any) -> Array:
        column = self._lane + step * self._lanes
        return jnp.minimum(column, self.size - 1) if self.size % self._lanes else column

    def _global(self, step: Any) -> Array:
        return self._start + self._column(step) * self._stride


class _PackedRows(_Rows):
    """A thread for each row, and the block's rows are copied in and out as one piece."""

    def load(self) -> None:
        def whole() -> None:
            for name, held in self._held.items():
                start_copy(self._refs[name], (self._first * self.size,), held)

        def some(places: Array) -> None:
            for name, held in self._held.items():
                found = gather(self._refs[name], self._first * self.size + places, self._layout)
                scatter(held, places, found, self._layout)

        self._copy(whole, some)
        wait_for_copies()

    def write(self, destinations: Refs, of: Callable[[Tile], Operands]) -> None:
        @pl.loop(0, self.size)
        def _(step: Array) -> None:  # A gradient replaces its operand in shared memory.
            tile = self._step(step)
            values, places = of(tile), self._place_of(tile["column"])
            for name in destinations:
                held = self._held[name]
                scatter(held, places, values[name].astype(held.dtype), self._layout)

        def whole() -> None:
            for name, output in destinations.items():
                held = self._held[name]
                vector = math.gcd(held.shape[0] // LANES, 16 // held.dtype.itemsize)
                layout = Span(0, held.shape[0], vector).layout
                self._window(output)[...] = plgpu.load(held, layout=layout)

        def some(places: Array) -> None:
            for name, output in destinations.items():
                found = gather(self._held[name], places, self._layout)
                scatter(output, self._first * self.size + places, found, self._layout)

        synchronise_warpgroup()
        self._copy(whole, some)

    def _copy(self, whole: Callable[[], None], some: Callable[[Array], None]) -> None:
        """The last block moves single elements, and repeats its last one to stay in bounds."""
        rows = self._count - self._first

        def ragged() -> None:
            @pl.loop(0, self.size)
            def _(step: Array) -> None:
                some(jnp.minimum(self._thread + step * self.threads.size, rows * self.size - 1))

        if self._count % self.threads.size:
            lax.cond(rows < self.threads.size, ragged, whole)
        else:
            whole()

    def _window(self, ref: Any) -> Any:
        return ref.at[pl.ds(self._first * self.size, self.threads.size * self.size)]

    def _place_of(self, column: Array) -> Array:
        return self._thread * self.size + column

    def _step(self, step: Any) -> Tile:
        """Rows that start in the same bank of shared memory start at different classes."""
        itemsize = self._held["logits"].dtype.itemsize
        words, odd_bytes = divmod(self.size * itemsize, 4)
        clashes = 1 if odd_bytes else math.gcd(words, _BANKS)
        column = self.threads.filled(0, jnp.int32) + step
        if clashes > 1:
            turn = (self._thread & (_BANKS - 1)) >> (_BANKS // clashes).bit_length() - 1
            column += turn * (4 // itemsize)
            column = jnp.where(column < self.size, column, column - self.size)
        return self._tile(column, self._place_of(column))
