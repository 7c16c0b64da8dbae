"""Every example at once, as a `Row`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.xla import workarounds
from jaxloss._core import mesh
from jaxloss._core.backend import Target
from jaxloss._core.formula import Row, Tile, logits_of
from jaxloss._core.job import Job
from jaxloss._core.numerics import lowest
from jaxloss._core.operands import Operands


class WholeRows(Row):
    def __init__(self, job: Job, operands: Operands, target: Target):
        self._axis, self._shards, self._target = job.class_axis, job.class_shards, target
        self._arrays = {name: value for name, value in operands.items() if job.in_tile(name)}
        shape = job.shape(operands)
        width, others = shape[self._axis], set(range(-len(shape), 0)) - {self._axis}
        self.names, self.size = frozenset(self._arrays), mesh.whole_size(width, self._shards)
        columns = jnp.arange(width, dtype=jnp.int32) + mesh.first_index(width, self._shards)
        self.tile = self._arrays | {"column": jnp.expand_dims(columns, tuple(others))}
        self._is_stored = workarounds.stores_rows(job, operands, target)

    def max(self, of: Callable[[Tile], Operands]) -> Operands:
        values = workarounds.fused_maxima(of, self.tile, self._axis, self._target)
        peaks = {
            name: value.max(self._axis, keepdims=True, initial=lowest(value.dtype))
            for name, value in lax.stop_gradient(values).items()
        }
        return lax.pmax(peaks, self._shards)

    def sum(self, of: Callable[[Tile], Operands]) -> Operands:
        terms, axes = of(self.tile), (self._axis,)
        if self._is_stored and len(terms) == 1:
            sums = {name: value.sum(axes, keepdims=True) for name, value in terms.items()}
        else:
            sums = workarounds.fused_sums(of, self.tile, axes, self._target)
        return lax.psum(sums, self._shards)

    def at(self, index: Array) -> Tile:
        arrays = self._arrays.items()
        return {name: mesh.pick(array, index, self._axis, self._shards) for name, array in arrays}

    def scaled(self, logits: Array, factor: Array | float) -> Array:
        return _scaled(logits, factor)

    def argmax(self, peak: Array) -> Array:
        # XLA may compute the logits anew, so that none equals `peak`.
        logits = lax.stop_gradient(logits_of(self.tile))
        first = jnp.argmax(logits, self._axis, keepdims=True).astype(jnp.int32)
        if not self._shards:
            return first
        highest = logits.max(self._axis, keepdims=True)
        first += mesh.first_index(logits.shape[self._axis], self._shards)
        is_lower = highest < lax.pmax(highest, self._shards)
        return lax.pmin(jnp.where(is_lower, self.size, first), self._shards)

    def replaced(self, tile: Tile, values: Array, index: Array, by: Array | float) -> Array:
        if tile is not self.tile or not self._is_stored:
            return super().replaced(tile, values, index, by)
        index = jnp.broadcast_to(index, jnp.broadcast_shapes(index.shape, jnp.shape(by)))
        return jnp.put_along_axis(values, index, by, self._axis, inplace=False, mode="drop")


@jax.custom_jvp
def _scaled(logits: Array, factor: Array | float) -> Array:
    return logits * factor


@_scaled.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    logits, factor = primals
    finite = jnp.where(jnp.isinf(logits), 0.0, logits)
    return _scaled(*primals), tangents[0] * factor + finite * tangents[1]
