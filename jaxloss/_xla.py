"""Runs a job as plain `jax.numpy`, which XLA fuses on any device."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss import _positives
from jaxloss._autodiff import with_rule
from jaxloss._formulas.row import PER_CLASS, Tile
from jaxloss._job import Job, Operands, formula_operands, scaled, weigh
from jaxloss._mesh import first_column, varying, varying_axes

# Stands in for masked elements: a valid logit, probability, label and weight.
_HARMLESS = 0.5


def evaluate(job: Job, operands: Operands, wanted: frozenset[str]) -> tuple[Array, Operands]:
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
                operands[name] = jnp.where(operands["where"], value, _HARMLESS)

    rule = _elementwise_rule(job) if job.class_axis is None else _row_rule(job, job.class_axis)
    inputs = formula_operands(operands)
    terms = rule({name: inputs.pop(name) for name in moving if name in inputs}, inputs)
    terms = weigh(terms, operands)
    if axes := [axis for axis in job.sum_axes if axis != job.class_axis]:
        terms = apart_on_cpu(terms).sum(axes, keepdims=True)
    return scaled(terms, operands)


def _elementwise_rule(job: Job) -> Callable[[Operands, Operands], Array]:
    def gradients(operands: Operands, cotangent: Array) -> Operands:
        if jax.default_backend() == "cpu":
            # A CPU writes what value and slope share to memory; computing it twice is faster.
            operands = operands | {"predictions": lax.optimization_barrier(operands["predictions"])}
        return {"predictions": cotangent * job.formula(**operands)[1]}

    return with_rule(lambda operands: job.formula(**operands)[0], gradients)


def _row_rule(job: Job, axis: int) -> Callable[[Operands, Operands], Array]:
    def apply(operands: Operands) -> tuple:
        row = _WholeRows(job, operands, axis)
        per_row = {name: value for name, value in operands.items() if name not in PER_CLASS}
        return *job.formula(row, **per_row), row.tile

    def gradients(operands: Operands, cotangent: Array) -> Operands:
        _, slopes, tile = apply(operands)
        return {name: slope(tile) for name, slope in slopes(cotangent).items()}

    return with_rule(lambda operands: apply(operands)[0], gradients)


class _WholeRows:
    """Every example at once, as a `Row`."""

    def __init__(self, job: Job, operands: Operands, axis: int):
        self._axis, self._shards = axis, job.class_shards
        self._shape = operands["predictions"].shape
        self._arrays = {name: value for name, value in operands.items() if name in PER_CLASS}
        self.names = frozenset(self._arrays)
        self.size = self._shape[axis] * (lax.axis_size(self._shards) if self._shards else 1)
        self._first = first_column(self._shards, self._shape[axis])
        columns = lax.broadcasted_iota(jnp.int32, self._shape, len(self._shape) + axis)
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


def apart_on_cpu(terms: Array) -> Array:
    """`terms`, unchanged, behind a select.

    XLA's CPU backend hands a sum and the arithmetic before it to a library that has no
    select, and writes each input of that arithmetic to memory: ten times slower.
    """
    if jax.default_backend() != "cpu":
        return terms
    return jnp.where(terms == terms, terms, jnp.nan)
