"""The best classes of each example, for evaluation and for serving."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxloss._core.formula import Formula, Operand, Role, Row, Term, Tile
from jaxloss._core.linear_logits import LinearLogits
from jaxloss._core.options import MEMORY_LIMIT, AxisName, Implementation, Input, checks_keywords
from jaxloss._core.sparse_labels import dense
from jaxloss._pipeline.loss import compute


@checks_keywords
def top_k(
    logits: Input | LinearLogits,
    k: int,
    *,
    exclude: Input | None = None,
    where: Input | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
    memory_limit: int = MEMORY_LIMIT,
) -> tuple[Array, Array]:
    """The `k` highest logits of each example and their classes, as `lax.top_k` gives them.

    The search is exact, and the first class wins a tie. The values are differentiable.

    Args:
        logits: `[..., C]`.
        k: At least 1, and static.
        exclude: `[..., K]` class indices, padded with -1, to leave out for each example.
        where: Masks examples or, if it has the rank of `logits`, classes.

    Returns:
        The values and the int32 indices, `[..., k]` each, best first. A slot that no class is
        left for holds -inf and -1.

    Examples:
        >>> values, indices = jaxloss.top_k([[1.0, 5.0, 3.0]], 3, exclude=[[1, -1]])
        >>> print(values, indices)
        [[  3.   1. -inf]] [[ 2  0 -1]]
    """
    if not isinstance(k, numbers.Integral):
        raise TypeError(f"k must be a static int, but is {k!r}.")
    if k < 1:
        raise ValueError(f"k must be at least 1, but is {k}.")
    _, found = compute(_TOP_K, {"statistics": _Best._fields}, **locals())
    return found["top_values"], found["top_indices"]


class _Best(NamedTuple):
    top_values: Array
    top_indices: Array

    def statistic(self, name: str) -> Array:
        return getattr(self, name)


def _forward(row: Row, k: int, statistics: Any) -> tuple[Array, _Best]:
    best = _Best(*row.top_k(k))
    return jnp.zeros_like(best.top_values[..., :1]), best


def _rule(
    tile: Tile, cotangent: Array, best: _Best, top_values: Array | float = 0.0
) -> dict[str, Array]:
    columns = tile["column"]
    slopes = jnp.where(best.top_indices >= 0, top_values, 0.0)
    gradient = dense(best.top_indices - columns[..., :1], slopes, columns.shape[-1])
    return {"logits": gradient + 0.0 * cotangent}  # That is NaN for an invalid example.


_TOP_K = Formula(
    _forward,
    _rule,
    Term.ROW,
    {
        "logits": Operand(Role.LOGITS),
        "k": Operand(Role.SETTING),
        "statistics": Operand(Role.SETTING),
    },
    _Best._fields,
    has_kernel=False,
)
