"""Labels given by the indices of the classes that have any."""

import dataclasses
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxloss._core.formula import Tile
from jaxloss._core.mesh import pick_each
from jaxloss._core.operands import Operands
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


def is_worth_listing(slots: Any, classes: Any) -> bool:
    """Whether `listed_tile`, which compares each slot with each, costs less than `dense`.

    It is 2.8× as fast on a CPU, with 32 slots among 16000 classes.
    """
    return isinstance(slots * classes, int) and slots > _FEW and 2 * slots * slots <= classes


def listed_tile(indices: Array, values: Array, arrays: Operands, classes: int) -> Tile:
    """`SparseLabels` as a tile of their own, beside rows whose labels are all 0.

    It has `arrays` at each listed class, once. The slots that are left have the column -1.
    """
    shape = *arrays["logits"].shape[:-1], indices.shape[-1]
    indices, values = jnp.broadcast_to(indices, shape), jnp.broadcast_to(values, shape)
    is_same = indices[..., None] == indices[..., None, :]
    is_used = ~jnp.tril(is_same, -1).any(-1) & (indices >= 0) & (indices < classes)
    return {name: pick_each(array, indices, ()) for name, array in arrays.items()} | {
        "column": jnp.where(is_used, indices, -1),
        "labels": jnp.where(is_used, jnp.where(is_same, values[..., None, :], 0.0).sum(-1), 0.0),
    }


def added_by_labels(of: Callable[[Tile], Operands], listed: Tile, zeros: Array) -> Operands:
    """What each slot adds to sums that were taken with labels of 0."""
    without = of(listed | {"labels": zeros})
    return {
        name: jnp.where(
            (listed["column"] >= 0) & (terms != without[name]), terms - without[name], 0.0
        )
        for name, terms in of(listed).items()
    }


@partial(jnp.vectorize, signature="(c),(k),(k)->(c)")
def put_listed(rows: Array, columns: Array, listed: Array) -> Array:
    """`rows`, with the values of a `listed_tile` in their places."""
    return rows.at[columns].set(listed, mode="drop", wrap_negative_indices=False)
