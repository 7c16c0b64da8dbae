"""Runs a job as plain `jax.numpy`, which XLA fuses on any device."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss import _fusion, _positives
from jaxloss._autodiff import with_rule
from jaxloss._formulas.guards import moving_only_where, product
from jaxloss._formulas.row import PER_CLASS, Tile
from jaxloss._job import Job, Operands, formula_operands, scaled, weigh
from jaxloss._mesh import first_column, mesh_of, varying, varying_axes


def evaluate(job: Job, operands: Operands, wanted: frozenset[str]) -> tuple[Array, Operands]:
    if wanted and job.class_axis is None and _fusion.on_cpu():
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
    if "where" in operands:
        # Masking the terms alone would leave 0 * NaN in the gradients.
        for name, value in operands.items():
            if value.dtype == job.dtype and name != "scale":
                operands[name] = moving_only_where(operands["where"], value)

    rule = (
        _elementwise_rule(job)
        if job.class_axis is None
        else _row_rule(job, job.class_axis, value_only=not moving)
    )
    inputs = formula_operands(operands) | {k: v for k, v in operands.items() if k == "positives"}
    terms = rule({name: inputs.pop(name) for name in moving if name in inputs}, inputs)
    terms = weigh(terms, operands, product)
    if axes := [axis for axis in job.sum_axes if axis != job.class_axis]:
        terms = _fusion.fast_sum(terms, axes)
    return scaled(terms, operands, product)


def _elementwise_rule(job: Job) -> Callable[[Operands, Operands], Array]:
    def apply(operands: Operands) -> tuple[Array, Array]:
        if "positives" in operands:
            operands = dict(operands)
            shape = operands["predictions"].shape
            labels = _positives.dense(operands.pop("positives"), shape)
            # As booleans they have two users, and a CPU would write them to memory.
            operands["labels"] = labels.astype(job.dtype) if _fusion.on_cpu() else labels
        return job.formula(**operands)

    def gradients(operands: Operands, cotangent: Array) -> Operands:
        return {"predictions": cotangent * apply(_afresh(operands))[1]}

    return with_rule(lambda operands: apply(operands)[0], gradients)


def _row_rule(job: Job, axis: int, value_only: bool) -> Callable[[Operands, Operands], Array]:
    def apply(operands: Operands) -> tuple:
        row = _WholeRows(job, operands, axis, value_only)
        per_row = {name: value for name, value in operands.items() if name not in PER_CLASS}
        return *job.formula(row, **per_row), row.tile

    def gradients(operands: Operands, cotangent: Array) -> Operands:
        _, slopes, tile = apply(operands)
        # A CPU keeps the exponentials in memory for their sum, so there they are reused.
        tile = tile if _fusion.on_cpu() else _afresh(tile)
        return {name: slope(tile) for name, slope in slopes(cotangent).items()}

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
            own = jnp.where(here, found, jnp.zeros_like(found))
            return lax.psum(own, self._shards).astype(array.dtype)

        return jax.tree.map(pick, self._arrays)

    def replace(self, tile: Tile, values: Array, index: Array, by: Array | None = None) -> Array:
        new = 0.0 if by is None else by
        if _fusion.on_cpu() and mesh_of([values]).empty and isinstance(values.size, int):
            if not self._value_only:
                # The array is in memory anyway, and this spares a compare for each element.
                return jnp.put_along_axis(
                    values, index, new, self._axis, inplace=False, mode="drop"
                )
            if by is None and self.size <= 2**24:  # Columns are then exact as floats.
                # With no select before it, the sum needs no array: see `_fusion.fast_sum`.
                distance = tile["column"].astype(values.dtype) - index.astype(values.dtype)
                return values * jnp.minimum(jnp.abs(distance), 1.0)
        return jnp.where(tile["column"] == index, new, values)


def _afresh(operands: Operands) -> Operands:
    names = {"predictions", "targets", "positives"} & operands.keys()
    return operands | {name: _fusion.disguised(operands[name]) for name in names}
