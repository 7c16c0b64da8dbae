"""Every example at once, as a `Row`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.xla import workarounds
from jaxloss._backends.xla.selection import best
from jaxloss._core import mesh
from jaxloss._core.backend import Target
from jaxloss._core.formula import Row, Tile, logits_of, unmasked
from jaxloss._core.job import Job
from jaxloss._core.numerics import lowest
from jaxloss._core.operands import Key, Operands, Wanted
from jaxloss._core.sparse_labels import added_by_labels, listed_tile, put_listed


def columns_of(job: Job, operands: Operands) -> Array:
    """The indices of this device's classes, along the class axis."""
    shape, axis = job.shape(operands), job.class_axis
    first = mesh.first_index(shape[axis], job.class_shards)
    others = tuple(set(range(-len(shape), 0)) - {axis})
    return jnp.expand_dims(jnp.arange(shape[axis], dtype=jnp.int32) + first, others)


class WholeRows(Row):
    def __init__(self, job: Job, operands: Operands, target: Target, scatters: bool):
        self._axis, self._shards, self._target = job.class_axis, job.class_shards, target
        self._arrays = {name: value for name, value in operands.items() if job.in_tile(name)}
        self._listed: Tile | None = None
        if Key.VALUES in operands:
            labels = operands[Key.INDICES], operands[Key.VALUES]
            self._listed = listed_tile(*labels, self._arrays, job.shape(operands)[-1])
            self._arrays["labels"] = workarounds.hidden_zeros(job, operands, self._listed["column"])
        self.names = frozenset(self._arrays)
        self.size = mesh.whole_size(job.shape(operands)[self._axis], self._shards)
        self.tile = self._arrays | {"column": columns_of(job, operands)}
        self._is_stored, self._scatters = workarounds.stores_rows(job, operands, target), scatters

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
        if self._listed:
            added = added_by_labels(of, self._listed, jnp.zeros_like(self._listed["labels"]))
            sums = {name: sums[name] + added[name].sum(axes, keepdims=True) for name in sums}
        return lax.psum(sums, self._shards)

    def gradients(self, of: Callable[[Tile], Operands], wanted: Wanted) -> Operands:
        if not self._listed:
            return of(self.tile)
        # Rounded first, as the scatter takes the array through memory.
        whole, listed = (
            of(tile)["logits"].astype(wanted.get("logits", tile["logits"].dtype))
            for tile in (self.tile, self._listed)
        )
        return {"logits": put_listed(whole, self._listed["column"], listed)}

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

    def rank(self, labels: Array) -> Array:
        scores = self._scores()
        own = mesh.pick(scores, labels, self._axis, self._shards)

        def flags(tile: Tile) -> Operands:
            """As floats, one sum also shows a NaN. It is exact up to 2**24."""
            is_rival = unmasked(tile, (tile["logits"] >= own) & (tile["column"] != labels), False)
            return {
                "rivals": jnp.where(jnp.isnan(tile["logits"]), jnp.nan, is_rival.astype(own.dtype))
            }

        tile = self.tile | {"logits": scores}
        rivals = workarounds.fused_sums(flags, tile, (self._axis,), self._target)["rivals"]
        rivals = lax.psum(rivals, self._shards)
        return jnp.where(jnp.isnan(rivals), self.size, rivals.astype(jnp.int32))

    def top_k(self, k: int) -> tuple[Array, Array]:
        scores, classes = self._scores(), unmasked(self.tile, self.tile["column"], -1)
        is_masked = Key.CLASS_MASK in self.tile
        return best(scores, jnp.broadcast_to(classes, scores.shape), k, is_masked, self._shards)

    def _scores(self) -> Array:
        """To be compared. Computed anew for each use, they might be rounded differently."""
        return lax.optimization_barrier(lax.stop_gradient(logits_of(self.tile)))

    def replaced(self, tile: Tile, values: Array, index: Array, by: Array | float) -> Array:
        if tile is not self.tile or not self._scatters:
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
