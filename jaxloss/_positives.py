"""Labels given as the indices of each row's positive classes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# Up to this many indices a row, comparing with all of them beats searching.
_SCAN_LIMIT = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Positives:
    """Multi-label targets as class indices, in place of a dense array of 0s and 1s.

    A pytree, so it passes through `jit`, `vmap` and `scan` like an array.

    Attributes:
        indices: Integers of shape `[..., K]`: the positive classes of each row, in any
            order, padded with -1. A repeated index counts once.

    Examples:
        >>> logits = jnp.array([[1.0, 2.0, 3.0]])
        >>> labels = jaxloss.Positives([[0, -1]])
        >>> loss = jaxloss.sigmoid_binary_cross_entropy(logits, labels, reduction="sum")
        >>> print(f"{loss:.4f}")
        5.4888
    """

    indices: Any


def is_searched(slots: int) -> bool:
    return slots > _SCAN_LIMIT


def prepared(indices: Array) -> Array:
    """`indices` as `marks` and the kernels expect them: sorted if they are many."""
    if indices.shape[-1] == 0:
        return jnp.pad(indices, [(0, 0)] * (indices.ndim - 1) + [(0, 1)], constant_values=-1)
    return jnp.sort(indices, axis=-1) if is_searched(indices.shape[-1]) else indices


def count_below(index_at: Callable[[Array], Array], slots: int, column: Array) -> Array:
    """How many of a row's sorted indices lie below `column`: an unrolled binary search."""
    count = jnp.zeros_like(column)
    for bit in reversed(range(slots.bit_length())):
        probe = count + (1 << bit)
        below = (probe <= slots) & (index_at(jnp.minimum(probe, slots) - 1) < column)
        count = jnp.where(below, probe, count)
    return count


def marks(indices: Array, columns: Array) -> Array:
    """Whether each of `columns` is a positive of its row. XLA fuses this into the loss."""
    slots = indices.shape[-1]
    if not is_searched(slots):
        marked = indices[..., :1] == columns
        for slot in range(1, slots):
            marked |= indices[..., slot : slot + 1] == columns
        return marked

    def index_at(slot: Array) -> Array:
        return jnp.take_along_axis(indices, slot, axis=-1, mode="clip")

    return index_at(count_below(index_at, slots, columns)) == columns


def dense(indices: Array, shape: tuple[int, ...]) -> Array:
    return marks(indices, lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1))
