"""Runs a job as plain `jax.numpy`, which XLA fuses on any device."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss import _positives
from jaxloss._autodiff import with_rule
from jaxloss._formulas.guards import moving_only_where, product
from jaxloss._formulas.row import PER_CLASS, Tile
from jaxloss._job import Job, Operands, formula_operands, scaled, weigh
from jaxloss._mesh import devices_unseen, first_column, varying, varying_axes

_RUN = 512  # Terms in the first stage of a long sum on a GPU.


def evaluate(job: Job, operands: Operands, wanted: frozenset[str]) -> tuple[Array, Operands]:
    if wanted and job.class_axis is None and jax.default_backend() == "cpu":
        # A CPU writes what value and gradient share to memory. Two passes are faster.
        large = {k: v for k, v in operands.items() if v.shape == operands["predictions"].shape}
        apart = operands | lax.optimization_barrier(large)
        return _evaluate(job, operands, frozenset())[0], _evaluate(job, apart, wanted)[1]
    return _evaluate(job, operands, wanted)


def _evaluate(job: Job, operands: Operands, wanted: frozenset[str]) -> tuple[Array, Operands]:
    operands = {name: job.widened(name, value) for name, value in operands.items()}
    if not wanted:
        return _total(job, {}, operands), {}

    # An operand that outputs share gets a copy for each, so that each has its own slope.
    output_shape = job.output_shape(operands["predictions"].shape)
    output_axes = varying_axes(*operands.values())
    if job.class_axis is not None:
        output_axes -= frozenset(job.class_shards)
    moving = {}
    for name in wanted:
        value = operands.pop(name)
        value = jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, output_shape))
        moving[name] = varying(value, output_axes)
    total, pull_back = jax.vjp(lambda moving: _total(job, moving, operands), moving)
    return total, pull_back(jnp.ones_like(total))[0]


def _total(job: Job, moving: Operands, fixed: Operands) -> Array:
    operands = fixed | moving
    if "positives" in operands:
        operands["labels"] = _positives.dense(operands["positives"], operands["predictions"].shape)
    if "where" in operands:
        # Masking the terms alone would leave 0 * NaN in the gradients.
        for name, value in operands.items():
            if value.dtype == job.dtype and name != "scale":
                operands[name] = moving_only_where(operands["where"], value)

    rule = _elementwise_rule(job) if job.class_axis is None else _row_rule(job, job.class_axis, value_only=not moving)
    inputs = formula_operands(operands)
    terms = rule({name: inputs.pop(name) for name in moving if name in inputs}, inputs)
    terms = weigh(terms, operands, product)
    if axes := [axis for axis in job.sum_axes if axis != job.class_axis]:
        terms = _sum(terms, axes)
    return scaled(terms, operands, product)


def _elementwise_rule(job: Job) -> Callable[[Operands, Operands], Array]:
    def gradients(operands: Operands, cotangent: Array) -> Operands:
        return {"predictions": cotangent * job.formula(**_afresh(operands))[1]}

    return with_rule(lambda operands: job.formula(**operands)[0], gradients)


def _row_rule(job: Job, axis: int, value_only: bool) -> Callable[[Operands, Operands], Array]:
    def apply(operands: Operands) -> tuple:
        row = _WholeRows(job, operands, axis, value_only)
        per_row = {name: value for name, value in operands.items() if name not in PER_CLASS}
        return *job.formula(row, **per_row), row.tile

    def gradients(operands: Operands, cotangent: Array) -> Operands:
        _, slopes, tile = apply(operands)
        return {name: slope(_afresh(tile)) for name, slope in slopes(cotangent).items()}

    return with_rule(lambda operands: apply(operands)[0], gradients)


class _WholeRows:
    """Every example at once, as a `Row`."""

    def __init__(self, job: Job, operands: Operands, axis: int, value_only: bool):
        self._value_only = value_only
        self._axis, self._shards = axis, job.class_shards
        self._shape = operands["predictions"].shape
        self._arrays = {name: value for name, value in operands.items() if name in PER_CLASS}
        self.names = frozenset(self._arrays)
        self.size = self._shape[axis] * (lax.axis_size(self._shards) if self._shards else 1)
        self._first = first_column(self._shards, self._shape[axis])
        columns = jnp.arange(self._shape[axis], dtype=jnp.int32)
        columns = jnp.expand_dims(columns, [a for a in range(-len(self._shape), 0) if a != axis])
        self.tile = self._arrays | {"column": columns + self._first}

    def max(self, of: Callable[[Tile], Operands]) -> Operands:
        local = partial(jnp.max, axis=self._axis, keepdims=True, initial=-jnp.inf)
        peaks = jax.tree.map(local, lax.stop_gradient(of(self.tile)))
        return lax.pmax(peaks, self._shards) if self._shards else peaks

    def sum(self, of: Callable[[Tile], Operands]) -> Operands:
        sums = jax.tree.map(partial(jnp.sum, axis=self._axis, keepdims=True), of(self.tile))
        return lax.psum(sums, self._shards) if self._shards else sums

    def at(self, index: Array) -> Tile:
        width = self._shape[self._axis]
        local = jnp.clip(index, 0, self.size - 1) - self._first

        def pick(array: Array) -> Array:
            found = jnp.take_along_axis(array, local, self._axis, mode="clip")
            if not self._shards:
                return found
            here = (local >= 0) & (local < width)
            return lax.psum(jnp.where(here, found, jnp.zeros_like(found)), self._shards).astype(
                array.dtype
            )

        return jax.tree.map(pick, self._arrays)

    def replace(self, tile: Tile, values: Array, index: Array, by: Array | None = None) -> Array:
        exact_as_floats = isinstance(self.size, int) and self.size <= 2**24
        if not (jax.default_backend() == "cpu" and self._value_only and exact_as_floats):
            return jnp.where(tile["column"] == index, 0.0 if by is None else by, values)
        # With no select before it, a CPU's sum needs no temporary array: see `apart_on_cpu`.
        distance = tile["column"].astype(values.dtype) - index.astype(values.dtype)
        return values * jnp.minimum(jnp.abs(distance), 1.0)


def _afresh(operands: Operands) -> Operands:
    """The same logits, in a form that XLA does not recognise.

    XLA writes an expensive result to memory if value and gradient both use it.
    Computing it twice is several times faster.
    """
    names = {"predictions", "targets"} & operands.keys()
    return operands | {name: _disguised(operands[name]) for name in names}


@jax.custom_jvp
def _disguised(x: Array) -> Array:
    bits = lax.bitcast_convert_type(x, f"int{8 * x.itemsize}")
    return lax.bitcast_convert_type(bits | bits, x.dtype)


_disguised.defjvps(lambda tangent, *_: tangent)

def _sum(terms: Array, axes: list[int]) -> Array:
    """On a GPU, in two stages: XLA's fastest fused sum is over short runs."""
    trailing = next(n for n in range(terms.ndim + 1) if -n - 1 not in axes)
    kept, length = terms.shape[: terms.ndim - trailing], math.prod(terms.shape[terms.ndim - trailing :])
    alone = jax.default_backend() == "gpu" and devices_unseen([terms]) == 1
    if alone and isinstance(terms.size, int) and terms.size >= 2**24 and length % _RUN == 0:
        runs = _unmerged(terms.reshape(*kept, length // _RUN, _RUN).sum(-1))
        terms = runs.reshape(*kept, *(1,) * (trailing - 1), length // _RUN)
    return apart_on_cpu(terms).sum(axes, keepdims=True)


@jax.custom_jvp
def _unmerged(partial_sums: Array) -> Array:
    """Keeps XLA from joining two sums. The cotangent needs no such barrier."""
    return lax.optimization_barrier(partial_sums)


_unmerged.defjvps(lambda tangent, *_: tangent)


def apart_on_cpu(terms: Array) -> Array:
    """`terms`, unchanged, behind a select.

    XLA's CPU backend hands a sum and the arithmetic before it to a library that has no
    select, and writes each input of that arithmetic to memory: ten times slower.
    """
    if jax.default_backend() != "cpu":
        return terms
    return jnp.where(terms == terms, terms, jnp.nan)
