"""The k highest scores of each row, without sorting the row."""

import jax.numpy as jnp
from jax import Array, lax

_GROUP = 32


def highest(scores: Array, k: int) -> Array:
    """The indices that `lax.top_k` gives, for a `k` that is no more than the width.

    The k best classes lie in the k groups with the highest maxima, the first ones in a tie.
    """
    *rows, width = scores.shape
    if not isinstance(width, int) or width < 4 * k * _GROUP:
        return lax.top_k(scores, k)[1]
    whole = width - width % _GROUP
    maxima = [scores[..., :whole].reshape(*rows, whole // _GROUP, _GROUP).max(-1)]
    maxima += [scores[..., whole:].max(-1, keepdims=True)] if whole < width else []
    groups = jnp.sort(highest(jnp.concatenate(maxima, -1), k))
    members = lax.broadcasted_iota(jnp.int32, (*rows, k, _GROUP), len(rows) + 1)
    classes = (groups[..., None] * _GROUP + members).reshape(*rows, k * _GROUP)
    candidates = jnp.where(classes < width, taken(scores, classes), -jnp.inf)
    return taken(classes, lax.top_k(candidates, k)[1])


def taken(array: Array, indices: Array) -> Array:
    return jnp.take_along_axis(array, indices, -1, mode="clip")
