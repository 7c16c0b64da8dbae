"""The `Sums` that a sweep takes over some classes, and how those of two parts merge.

    total       of the exponentials E, or of an elementwise formula's terms
    peak        the highest logit z
    prediction  the first class that has it
    below       of E, over the logits that are below the peak
    drop        of E (peak - z)
    gap         of -w (z - shift), for label smoothing
    slope       of the stored values, for the gradient of a scalar bias
    rivals      how many classes besides the label score at least as high

About any other point than the peak, a small entropy is the difference of two large numbers. So
each part takes `below` and `drop` about its own peak, and moves to the higher one in a merge.
"""

from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.head.types import Sums
from jaxloss._core import mesh
from jaxloss._core.numerics import lowest, times


class Lanes(Protocol):
    """How an engine goes along the rows of a tile."""

    def reduce(self, summands: Sums) -> Sums:
        """The maximum for `peak`, and sums for the others."""

    def spread(self, of_rows: Array) -> Array: ...

    def argmax(self, logits: Array, peak: Array) -> Array: ...


def of_tile(summands: Sums, wanted: Sums, lanes: Lanes) -> Sums:
    sums = lanes.reduce(summands)
    if wanted.prediction is not None:
        sums = sums._replace(prediction=lanes.argmax(summands.peak, sums.peak))
    if wanted.drop is None:
        return sums
    highest = -lowest(sums.peak.dtype)
    peak = jnp.maximum(sums.peak, -highest)
    drop = lanes.spread(peak) - summands.peak
    # XLA may compute the logits anew and round them differently, so the peak has some width.
    below = jnp.where(drop > lanes.spread(2.0**-18 * (1.0 + jnp.abs(peak))), summands.total, 0.0)
    more = lanes.reduce(Sums(below=below, drop=below * jnp.minimum(drop, highest)))
    return sums._replace(below=more.below, drop=more.drop)


def merged(first: Sums, later: Sums) -> Sums:
    if first.peak is None:
        return jax.tree.map(jnp.add, first, later)
    peak = jnp.maximum(first.peak, later.peak)
    found = jax.tree.map(jnp.add, _about(peak, first), _about(peak, later))._replace(peak=peak)
    if first.prediction is None:
        return found
    is_higher = later.peak > first.peak
    return found._replace(prediction=jnp.where(is_higher, later.prediction, first.prediction))


def of_rows(parts: Sums, classes: int, shards: mesh.Shards) -> Sums:
    """`[R, 1]` each, from the `[parts, R]` of every device. Each device has `classes`."""
    parts = jax.tree.map(lambda part: part[..., None], parts)
    if parts.peak is None:
        return jax.tree.map(lambda part: part.sum(0), parts)
    if parts.rivals is not None:
        parts = parts._replace(rivals=parts.rivals.astype(jnp.int32))
    peak = lax.pmax(parts.peak.max(0), shards)
    found = jax.tree.map(lambda part: lax.psum(part.sum(0), shards), _about(peak[None], parts))
    if parts.prediction is not None:
        columns = parts.prediction + mesh.first_index(classes, shards)
        first = jnp.where(parts.peak < peak[None], 2**31 - 1, columns).min(0)
        found = found._replace(prediction=lax.pmin(first, shards))
    return found._replace(peak=peak)


def _about(peak: Array, part: Sums) -> Sums:
    """The sums that add up, about a `peak` that is no lower than the part's own."""
    if part.drop is not None:
        is_lower = part.peak < peak
        rise = times(part.total, jnp.where(is_lower, peak - part.peak, 0.0))
        part = part._replace(
            below=jnp.where(is_lower, part.total, part.below), drop=part.drop + rise
        )
    return part._replace(peak=None, prediction=None)
