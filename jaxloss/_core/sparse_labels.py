"""Labels given by the indices of the classes that have any."""

import dataclasses
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxloss._core.records import record

# Up to this many indices a row, comparing each class with all of them is the fastest.
_FEW = 16


@record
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


@record
@dataclasses.dataclass(frozen=True)
class SparseLabels:
    """Soft labels for `softmax_cross_entropy` that are `values` at `indices`, and 0 elsewhere.

    For a teacher's stored top-k probabilities, or for mixup. A pytree.

    Attributes:
        indices: Integers of shape `[..., K]`, padded with -1. The classes are the last axis.
        values: At least 0, `[..., K]`. Those of a repeated index add up. Differentiable.

    Examples:
        >>> labels = jaxloss.SparseLabels([3, 0, -1], [0.75, 0.25, 0.0])
        >>> print(f"{jaxloss.softmax_cross_entropy(jnp.zeros(4), labels):.4f}")
        1.3863
    """

    indices: Any
    values: Any


def dense(indices: Array, values: Array | None, classes: int) -> Array:
    """The labels as an array: boolean if there are no `values`. Indices out of range drop out."""
    combine = jnp.logical_or if values is None else jnp.add
    values = jnp.ones_like(indices, bool) if values is None else values

    def scattered(indices: Array, values: Array) -> Array:
        at = jnp.zeros_like(values, shape=classes).at[indices]
        update = at.set if values.dtype == jnp.bool_ else at.add
        return update(values, mode="drop", wrap_negative_indices=False)

    if not isinstance(indices.shape[-1], int) or indices.shape[-1] > _FEW:
        return jnp.vectorize(scattered, signature="(k),(k)->(c)")(indices, values)
    # XLA fuses these comparisons into the loss.
    columns = jnp.expand_dims(jnp.arange(classes, dtype=jnp.int32), range(indices.ndim - 1))
    slots = (jnp.split(array, indices.shape[-1], -1) for array in (indices, values))
    zero = jnp.zeros((), values.dtype)
    return reduce(combine, (jnp.where(i == columns, v, zero) for i, v in zip(*slots, strict=True)))
