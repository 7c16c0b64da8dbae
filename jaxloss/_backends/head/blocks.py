"""Cuts a job into blocks of examples and chunks of classes, and adds up their results."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.head.plan import Walk
from jaxloss._core.backend import Target
from jaxloss._core.job import Job
from jaxloss._core.numerics import ceil_div
from jaxloss._core.operands import (
    Key,
    Operands,
    Part,
    Shape,
    Wanted,
    axes_of,
    linear_sides,
    part_of,
)

type Evaluate = Callable[[Job, Operands, Wanted], Operands]
_BY_CLASS = (Part.KERNEL, Part.BIAS, Part.SCALE)  # These parts may have a value for each class.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """The examples of one block. An array that broadcasts over examples is never spelt out."""

    examples: Shape = dataclasses.field(metadata={"static": True})
    # Each row's place among all the examples, or past them. None is all, in order.
    index: Array | None
    keep: Array  # `[R, 1]`

    def take(self, array: Array, fill: float = 0.5) -> Array:
        """`[R, X]` with `fill` in the masked rows, or `[1, X]` if all examples share `array`."""
        rows = array.reshape(math.prod(array.shape[:-1]), array.shape[-1])
        if rows.shape[0] == 1:
            return rows
        if (index := self._index_in(array.shape[:-1])) is not None:
            rows = rows.at[index].get(mode="clip")
        return self.masked(rows, fill)

    def masked(self, array: Array, fill: float = 0) -> Array:
        return jnp.where(self.keep, array, jnp.asarray(fill).astype(array.dtype))

    def added(self, total: Array, values: Array) -> Array:
        """The transpose of `take`. `values` is `[R, X]`, or already summed over the rows."""
        values = self.masked(values) if values.shape[0] == self.keep.shape[0] else values
        shape, lead = total.shape, total.shape[:-1]
        if math.prod(lead) == 1:
            return total + values.sum(0).reshape(shape).astype(total.dtype)
        if (index := self._index_in(lead)) is None:
            return values.astype(total.dtype).reshape(shape)
        at = total.reshape(math.prod(lead), shape[-1]).at[index]
        update = at.set if lead == self.examples else at.add
        return update(values.astype(total.dtype), mode="drop").reshape(shape)

    def _index_in(self, lead: Shape) -> Array | None:
        if lead == self.examples:
            return self.index
        own = jnp.arange(math.prod(lead), dtype=jnp.int32).reshape(lead)
        own = jnp.broadcast_to(own, self.examples).ravel()
        return own if self.index is None else own.at[self.index].get(mode="clip")


class Blocks:
    """All the blocks of a job. The first stands outside the loop, so that it can start the sums."""

    def __init__(self, walk: Walk, job: Job, operands: Operands):
        self._walk, self._job, self._operands = walk, job, operands
        self._examples = examples = job.shape(operands)[:-1]
        self._count = count = math.prod(examples)
        where = operands[Key.WHERE].any(-1) if Key.WHERE in operands else jnp.ones((), bool)
        keep = jnp.broadcast_to(where, examples).ravel()
        self._live, is_static = keep.sum(dtype=jnp.int32), isinstance(count, int)
        self.is_single = is_static and count <= walk.rows and not walk.tail
        self.first: Rows | None = None
        if count == 0 or (not (is_static or walk.stops)) or (count == walk.rows and not walk.sorts):
            self.is_single, self.first = True, Rows(examples, None, keep[:, None])
            return
        order = jnp.where(keep, jnp.arange(count, dtype=jnp.int32), count)
        order = jnp.sort(order, stable=False) if walk.sorts else order
        self._order = jnp.pad(order, (0, walk.rows), constant_values=count)
        self.first = None if walk.tail else self._rows(self._order, 0, walk.rows)

    def zeros(self, wanted: Wanted) -> Operands:
        """Totals for `Rows.added`, which `results` turns into what is wanted."""

        def zeros(name: str, dtype: Any) -> Array:
            type_ = self._job.result_type(name, dtype, self._operands)
            if type_.shape[-1] == 1 and type_.size != 1:  # A GPU's scatter adds in any order.
                type_ = type_.update(shape=(*self._examples, 1))
            is_sum = type_.shape[:-1] != self._examples and jnp.issubdtype(dtype, jnp.floating)
            return self._job.zeros_of(type_.update(dtype=self._job.dtype) if is_sum else type_)

        return {name: zeros(name, dtype) for name, dtype in wanted.items()}

    def results(self, totals: Operands) -> Operands:
        def result(name: str, total: Array) -> Array:
            shape = self._job.result_type(name, total.dtype, self._operands).shape
            axes = [axis for axis, size in enumerate(shape) if size != total.shape[axis]]
            return total.sum(axes, keepdims=True) if axes else total

        return {name: result(name, total) for name, total in totals.items()}

    def fold[T](self, block: Callable[[Rows, T], T], totals: T) -> T:
        return self.fold_rest(block, block(self.first, totals) if self.first else totals)

    def fold_rest[T](self, block: Callable[[Rows, T], T], totals: T) -> T:
        """The blocks after `first`."""
        if self.is_single:
            return totals
        rows, _, stops, tail = self._walk
        # Without the barrier XLA may run two blocks side by side: 1.7× the memory at
        # 16384×768×50257.
        totals, order = lax.optimization_barrier((totals, self._order))

        def loop(start: Any, count: Any, size: int, totals: T) -> T:
            def step(turn: Array, totals: T) -> T:
                return block(self._rows(order, start + turn * size, size), totals)

            return lax.fori_loop(0, count, step, totals)

        if tail:
            whole = (self._live + rows * 3 // 8) // rows
            totals = loop(0, whole, rows, totals)
            return loop(whole * rows, ceil_div(self._live - whole * rows, tail), tail, totals)
        count = ceil_div(self._count, rows)
        if stops:  # XLA would unroll a single turn and keep two sums: 1.6× the memory.
            count = ceil_div(self._live, rows) if self._walk.sorts else jnp.int32(count)
            count = lax.optimization_barrier(count)
        # The last block must be done with its matrix, whose place the cast sums then take.
        # That keeps the mean of the terms within its bound at 8192×1024×151936.
        return lax.optimization_barrier(loop(rows, count - 1, rows, totals))

    def _rows(self, order: Array, start: Any, size: int) -> Rows:
        index = lax.dynamic_slice_in_dim(order, start, size)
        return Rows(self._examples, index, (index < self._count)[:, None])


def in_chunks(
    evaluate: Evaluate, size: int, target: Target, job: Job, operands: Operands, wanted: Wanted
) -> Operands:
    """Takes `size` classes at a time, for a formula that treats them independently."""
    classes = job.shape(operands)[-1]
    if not isinstance(classes, int) or classes <= size:
        return evaluate(job, cleared(operands), wanted)
    count, zeros = ceil_div(classes, size), job.zeros(operands, dict.fromkeys(wanted, job.dtype))
    per_class = {name for name, value in (operands | zeros).items() if -1 in axes_of(name, value)}
    dtypes = {name: dtype if name in per_class else job.dtype for name, dtype in wanted.items()}

    def step(turn: Array, results: Operands) -> Operands:
        # The last chunk steps back, masks the classes of its neighbour, and goes first, so
        # that the neighbour overwrites their gradients.
        first = (count - 1 - turn) * size
        start = jnp.minimum(first, classes - size)
        cut = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=size, axis=-1)
        part = {name: cut(v) if name in per_class else v for name, v in operands.items()}
        if Key.INDICES in part:
            part[Key.INDICES] -= start
        part = cleared(part)
        if classes % size:
            is_new = jnp.arange(size, dtype=start.dtype) >= first - start
            is_new = is_new.reshape(*[1] * (len(job.shape(operands)) - 1), size)
            part[Key.CLASS_MASK] = is_new & part.get(Key.CLASS_MASK, True)
        found = {k: v.astype(dtypes[k]) for k, v in evaluate(job, part, dtypes).items()}
        write = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=-1)
        return {
            k: write(results[k], v) if k in per_class else results[k] + v for k, v in found.items()
        }

    start = {
        k: target.blank(v.astype(dtypes[k])) if k in per_class else v for k, v in zeros.items()
    }
    return lax.fori_loop(0, count, recomputed(step, target), start)


def recomputed[**P, R](step: Callable[P, R], target: Target) -> Callable[P, R]:
    """If JAX will differentiate a loop, its steps must not save their logits."""
    return step if target.platform else jax.checkpoint(step)


def for_each_layer(
    evaluate: Evaluate, at_once: int, job: Job, operands: Operands, wanted: Wanted
) -> Operands:
    """Maps over the axes that `vmap` has given a kernel or a bias, `at_once` logits at a time."""
    if not has_many_layers(job, operands):
        return evaluate(job, operands, wanted)
    shape, lead = job.shape(operands), job.lead(operands)
    shared = {k: v[0] for k, v in operands.items() if v.shape[0] == 1 and k != lead}
    own = {name: value for name, value in operands.items() if name not in shared}
    each = math.prod(shape[1:]) + sum(math.prod(array.shape[1:]) for array in _layers(operands))
    batch = max(at_once // max(each, 1), 1) if isinstance(each * shape[0], int) else 1
    inner = dataclasses.replace(job, memory_limit=job.memory_limit // batch)

    def one(own: Operands) -> Operands:
        return for_each_layer(evaluate, at_once // batch, inner, shared | own, wanted)

    found = lax.map(one, own, batch_size=batch if batch > 1 else None)
    return {k: v.sum(0, keepdims=True) if k in shared else v for k, v in found.items()}


def has_many_layers(job: Job, operands: Operands) -> bool:
    rank = len(job.shape(operands))
    return any(size != 1 for array in _layers(operands) for size in array.shape[: rank - 1])


def _layers(operands: Operands) -> list[Array]:
    """A block can give each example its own scalars, but not its own row or matrix."""
    parts = ((part_of(name), value) for name, value in operands.items())
    return [
        v for part, v in parts if part is Part.KERNEL or (part in _BY_CLASS and v.shape[-1] != 1)
    ]


def cleared(operands: Operands) -> Operands:
    """Clears what is masked and `Rows.take` would pass on: a matmul would spread its NaN."""
    operands, sides = dict(operands), linear_sides(operands)
    classes = operands[Part.KERNEL.of(sides[0])].shape[-1]
    if Key.WHERE in operands and operands[Key.WHERE].shape[-1] == operands[Key.WHERE].size != 1:
        where = operands[Key.WHERE]  # If it keeps no class, it masks the examples too.
        operands |= {Key.CLASS_MASK: where, Key.WHERE: where.any(-1, keepdims=True)}
    for mask in [operands[name] for name in (Key.WHERE, Key.CLASS_MASK) if name in operands]:
        used = mask.any(range(mask.ndim - 1))
        for name, value in operands.items():
            if part_of(name) in _BY_CLASS and value.shape[-1] == classes == used.size:
                keep = used.reshape(*[1] * (value.ndim - 1), classes)
                operands[name] = jnp.where(keep, value, jnp.zeros((), value.dtype))
    for name, value in operands.items():
        # Where one example is left, its own factor looks like a scalar.
        if Key.WHERE in operands and part_of(name) in (Part.SCALE, Part.OUTER) and value.size == 1:
            operands[name] = jnp.where(operands[Key.WHERE].any(), value, jnp.ones((), value.dtype))
    return operands
