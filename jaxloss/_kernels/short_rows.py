"""Runs a row formula on many short rows, one to a thread: one read, one write.

A block copies its rows to shared memory, where each thread can walk its own. A tile is one
class of every row in the block, so maxima and sums need no exchange between threads.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._formulas.row import PER_CLASS, Row, Tile, lowest
from jaxloss._job import Job, Operands, formula_operands, slope_dtype, weigh
from jaxloss._kernels import geometry
from jaxloss._kernels.geometry import LANES
from jaxloss._kernels.intrinsics import gather, scatter, synchronise_warpgroup
from jaxloss._kernels.launch import Refs, launch
from jaxloss._kernels.tiles import Span, cotangent

_BANKS = 32  # Of four bytes each, and as many threads in a warp.


def terms_and_slopes(
    job: Job, operands: Operands, wanted: frozenset[str], size: int
) -> tuple[Array, Operands]:
    """A block takes `size` rows. If the job sums all terms, each block sums its own."""
    *examples, classes = shape = operands["predictions"].shape
    count = math.prod(examples)
    flat = {name: _flattened(name, value, shape) for name, value in operands.items()}
    staged = geometry.staged(operands)
    blocks = geometry.ceil_div(count, size)
    is_total = len(job.sum_axes) == len(shape)
    slope_types = {name: slope_dtype(operands[name].dtype) for name in sorted(wanted)}
    # A slope replaces its operand in shared memory, unless it is wider.
    homes = {k: k if v == flat[k].dtype else f"{k} slope" for k, v in slope_types.items()}

    def short_rows(index: Array, refs: Refs, outputs: Refs, scratch: Refs) -> None:
        block = _Block(index * size, size, count, classes)
        block.load([(refs[name], scratch[name]) for name in staged], scratch["loaded"])
        row = _Rows(job, block, refs, {name: scratch[name] for name in staged})
        per_row = row.per_row()
        keep = per_row.get("where")
        term, slopes = job.formula(row, **formula_operands(per_row))
        if wanted:
            of_tile = slopes(cotangent(per_row))
            row.write([(scratch[home], of_tile[name]) for name, home in homes.items()], keep)
            block.store([(scratch[home], outputs[name]) for name, home in homes.items()])
        terms = block.rows.counted(weigh(term, per_row))
        if is_total:
            outputs["terms"][index] = terms.sum()
        else:
            outputs["terms"][pl.ds(block.first, size)] = terms

    types = {"terms": jax.ShapeDtypeStruct((blocks * (1 if is_total else size),), job.dtype)}
    types |= {k: jax.ShapeDtypeStruct((count * classes,), v) for k, v in slope_types.items()}
    held = {k: flat[k].dtype for k in staged} | {homes[k]: v for k, v in slope_types.items()}
    scratch: Refs = {name: plgpu.SMEM((size * classes,), dtype) for name, dtype in held.items()}
    scratch["loaded"] = plgpu.Barrier(num_arrivals=len(staged))
    found = launch(short_rows, flat, types, grid=blocks, scratch=scratch)
    terms = found.pop("terms")
    terms = (
        terms.reshape(-1, *[1] * len(examples)) if is_total else terms[:count].reshape(*examples, 1)
    )
    return terms, {name: slope.reshape(shape) for name, slope in found.items()}


def _flattened(name: str, value: Array, shape: tuple[int, ...]) -> Array:
    """Laid end to end, for every example or else for just one."""
    if math.prod(value.shape[:-1]) > 1:
        value = jnp.broadcast_to(value, (*shape[:-1], value.shape[-1]))
    return value.ravel()


class _Block:
    """`size` rows from `first`, and their way between global and shared memory."""

    def __init__(self, first: Array, size: int, count: int, classes: int):
        self.first, self.count, self.classes = first, count, classes
        self._is_ragged = count % size != 0
        self.rows = Span(0, size, 1, stop=count - first if self._is_ragged else None)

    def load(self, pairs: list[tuple[Any, Any]], barrier: Any) -> None:
        def whole() -> None:
            for source, held in pairs:
                in_bounds = plgpu.OOBFillMode.PROMISE_IN_BOUNDS
                plgpu.copy_gmem_to_smem(self._window(source), held, barrier, oob_mode=in_bounds)
            plgpu.barrier_wait(barrier)

        def some(places: Array) -> None:
            for source, held in pairs:
                found = gather(source, self.first * self.classes + places, self.rows.layout)
                scatter(held, places, found, self.rows.layout)

        self._copy(whole, some)
        synchronise_warpgroup()

    def store(self, pairs: list[tuple[Any, Any]]) -> None:
        def whole() -> None:
            for held, output in pairs:
                vector = math.gcd(held.shape[0] // LANES, 16 // held.dtype.itemsize)
                layout = Span(0, held.shape[0], vector).layout
                self._window(output)[...] = plgpu.load(held, layout=layout)

        def some(places: Array) -> None:
            for held, output in pairs:
                found = gather(held, places, self.rows.layout)
                scatter(output, self.first * self.classes + places, found, self.rows.layout)

        synchronise_warpgroup()
        self._copy(whole, some)

    def _copy(self, whole: Callable[[], None], some: Callable[[Array], None]) -> None:
        """The last block moves single elements, and repeats its last one to stay in bounds."""

        def ragged() -> None:
            last = self.rows.stop * self.classes - 1

            @pl.loop(0, self.classes)
            def _(step: Array) -> None:
                some(jnp.minimum(self.rows.columns() + step * self.rows.size, last))

        if self._is_ragged:
            lax.cond(self.rows.stop < self.rows.size, ragged, whole)
        else:
            whole()

    def _window(self, ref: Any) -> Any:
        return ref.at[pl.ds(self.first * self.classes, self.rows.size * self.classes)]


class _Rows(Row):
    """A `Row` whose per-row values are vectors, with an element for each row of the block."""

    def __init__(self, job: Job, block: _Block, refs: Refs, held: Refs):
        self._job, self._block, self._refs, self._held = job, block, refs, held
        self.names, self.size = frozenset(refs.keys() & PER_CLASS), block.classes
        self._layout, self._local = block.rows.layout, block.rows.columns()
        self._global = jnp.minimum(self._local + block.first, block.count - 1)

    def per_row(self) -> Operands:
        def fetch(ref: Any) -> Array:
            places = self._global if ref.shape[0] > 1 else self._block.rows.filled(0, jnp.int32)
            return gather(ref, places, self._layout)

        names = sorted(self._refs.keys() - PER_CLASS)
        return {name: self._decoded(name, fetch(self._refs[name])) for name in names}

    def max(self, of: Callable[[Tile], Operands]) -> Operands:
        return self._reduce(of, jnp.maximum, lowest(jnp.float32))

    def sum(self, of: Callable[[Tile], Operands]) -> Operands:
        return self._reduce(of, jnp.add, 0.0)

    def at(self, index: Array) -> Tile:
        return self._tile(jnp.minimum(jnp.maximum(index, 0), self.size - 1))

    def write(self, outputs: list[tuple[Any, Callable[[Tile], Array]]], keep: Array | None) -> None:
        @pl.loop(0, self.size)
        def _(step: Array) -> None:
            tile = self._tile(self._column(step))
            for held, of_tile in outputs:
                slope = of_tile(tile) if keep is None else jnp.where(keep, of_tile(tile), 0.0)
                places = self._local * self.size + tile["column"]
                scatter(held, places, slope.astype(held.dtype), self._layout)

    def _reduce(self, of: Callable, combine: Callable, start: float) -> Operands:
        def step(index: Array, carried: Operands) -> Operands:
            return jax.tree.map(combine, carried, of(self._tile(self._column(index))))

        # The loop's carry is named like a tile's values; their loads are dead code.
        names = of(self._tile(self._column(0)))
        return lax.fori_loop(0, self.size, step, {k: self._block.rows.filled(start) for k in names})

    def _column(self, step: Any) -> Array:
        """Rows that start in the same bank of shared memory start at different classes."""
        itemsize = self._held["predictions"].dtype.itemsize
        words, odd_bytes = divmod(self.size * itemsize, 4)
        clashes = 1 if odd_bytes else math.gcd(words, _BANKS)
        if clashes == 1:
            return self._block.rows.filled(0, jnp.int32) + step
        turn = (self._local & (_BANKS - 1)) >> (_BANKS // clashes).bit_length() - 1
        column = turn * (4 // itemsize) + step
        return jnp.where(column < self.size, column, column - self.size)

    def _tile(self, column: Array) -> Tile:
        def fetch(name: str) -> Array:
            if name in self._held:
                return gather(self._held[name], self._local * self.size + column, self._layout)
            ref = self._refs[name]
            places = column if ref.shape[0] == self.size else self._global * self.size + column
            return gather(ref, places, self._layout)

        tile = {name: self._decoded(name, fetch(name)) for name in sorted(self.names)}
        return tile | {"column": column}

    def _decoded(self, name: str, value: Array) -> Array:
        return value != 0 if self._refs[name].dtype == jnp.bool_ else self._job.widened(name, value)
