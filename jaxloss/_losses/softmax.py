"""Softmax cross-entropy with soft labels.

The softmax denominator is kept as `1 + excess`, with the peak's 1 left out of the sum.
A confident, correct example thus keeps its small loss and gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Unpack

import jax.numpy as jnp
from jax import Array

from jaxloss._core.domains import CLASS_MASS, FRACTION, is_mass
from jaxloss._core.formula import (
    Formula,
    Operand,
    Role,
    Row,
    Term,
    Tile,
    unmasked,
)
from jaxloss._core.linear_logits import LinearLogits
from jaxloss._core.numerics import at_least, exp, log1p, poison, times
from jaxloss._core.operands import Key
from jaxloss._core.options import Axis, AxisName, Input, Options, explains_options
from jaxloss._core.softmax import Slopes, Softmax, required
from jaxloss._core.sparse_labels import SparseLabels
from jaxloss._pipeline.loss import compute

WEIGHTS_AND_SMOOTHING = {
    "class_weights": Operand(Role.CLASS),
    "label_smoothing": Operand(Role.SCALAR, FRACTION, neutral=0),
}


@explains_options
def softmax_cross_entropy(
    logits: Input | LinearLogits,
    labels: Input | SparseLabels,
    axis: Axis = -1,
    where: Input | None = None,
    *,
    class_weights: Input | None = None,
    label_smoothing: Input = 0.0,
    axis_name: AxisName = None,
    **options: Unpack[Options],
) -> Array:
    """Softmax cross-entropy with dense labels.

    One term is `-sum(class_weights * y * log_softmax(x))`. A logit of -inf is harmless
    where its label is 0.

    Args:
        logits: `[..., C]`.
        labels: At least 0, `[..., C]`. They need not sum to 1. Or `SparseLabels`.
        class_weights: `[C]`. They enter the divisor of `"weighted_mean"`, not of `"mean"`.
        label_smoothing: `s` in [0, 1] replaces `y` by `y * (1 - s) + s / C`, where `C`
            counts the unmasked classes.

    Returns:
        One term for each example, or a scalar after a reduction.

    Examples:
        >>> logits = jnp.array([1.0, 0.0, -jnp.inf])
        >>> print(f"{jaxloss.softmax_cross_entropy(logits, [1, 0, 0]):.4f}")
        0.3133
    """
    return compute(_DENSE, **locals())


class _DenseSaved(NamedTuple):
    logits: Callable[[Tile], Array]  # Less their maximum.
    labels: Callable[[Tile], Array]  # Smoothed and weighted.
    mass: Array
    excess: Array


def _dense_forward(row: Row, label_smoothing: Array | None = None) -> tuple[Array, _DenseSaved]:
    _, (logits,) = row.centred("logits")
    share = None if label_smoothing is None else share_of_each_class(row, label_smoothing)

    def labels(tile: Tile) -> Array:
        y = mass_of(tile, tile["logits"])
        if label_smoothing is not None and share is not None:
            y = y * (1.0 - label_smoothing) + share
        return unmasked(tile, times(y, tile["class_weights"]) if "class_weights" in tile else y)

    def summands(tile: Tile) -> dict[str, Array]:
        x, y = logits(tile), labels(tile)
        found = apart_from_peak(x) | {"mass": y, "gap": times(y, -x)}
        is_as_given = label_smoothing is None and "class_weights" not in tile
        return found if is_as_given else found | {"given": unmasked(tile, mass_of(tile, x))}

    sums = row.sum(summands)
    excess = excess_of(sums)
    mass = sums["mass"] * poison_of_labels(row, sums.get("given", sums["mass"]))
    return sums["gap"] + mass * log1p(excess), _DenseSaved(logits, labels, mass, excess)


def _dense_rule(tile: Tile, cotangent: Array, saved: _DenseSaved) -> dict[str, Array]:
    found = surplus(saved.logits(tile), saved.labels(tile), saved.mass, saved.excess)
    return {"logits": found * (cotangent / (1.0 + saved.excess))}


def surplus(logits: Array, labels: Array, mass: Array, excess: Array) -> Array:
    """`mass * p - labels`, times the softmax's denominator."""
    return (mass * exp(logits) - labels) - labels * excess


def cross_entropy(
    softmax: Softmax,
    values: Array | None = None,
    label_smoothing: Array | None = None,
    z_loss: Array | None = None,
) -> tuple[Array, Slopes]:
    """The `Objective` for labels that are `values` at the listed classes, or 1 at the only one."""
    hard = softmax.weights if values is None else times(values, softmax.weights)
    hard *= 1.0 if label_smoothing is None else 1.0 - label_smoothing
    loss, slopes = times(hard, softmax.log_total - softmax.listed), Slopes(-hard)
    loss = loss if values is None else loss.sum(-1, keepdims=True)
    if label_smoothing is not None:
        uniform, slopes = required(softmax.uniform), slopes._replace(uniform=label_smoothing)
        mass = times(label_smoothing, uniform.weight)
        loss += times(label_smoothing, uniform.gap) + mass * softmax.log_total
    if z_loss is not None:
        logsumexp = softmax.shift + softmax.log_total
        loss += times(z_loss, logsumexp * logsumexp)
        slopes = slopes._replace(logsumexp=2.0 * times(z_loss, logsumexp))
    return loss, slopes


_DENSE = Formula(
    _dense_forward,
    _dense_rule,
    Term.ROW,
    {
        "logits": Operand(Role.LOGITS),
        "labels": Operand(
            Role.ELEMENT,
            CLASS_MASS,
            hint="For indices use softmax_cross_entropy_with_integer_labels.",
        ),
    }
    | WEIGHTS_AND_SMOOTHING,
    objective=cross_entropy,
)


def apart_from_peak(logits: Array) -> dict[str, Array]:
    """The summands for `excess_of`, from logits whose maximum is 0."""
    # 1 at the peak and 0 in the tail. A step would count twice, or never, a logit that
    # XLA computes anew for each sum and rounds differently.
    peak = jnp.minimum(jnp.maximum(4.0 * logits + 2.0, 0.0), 1.0)
    return {"tail": exp(logits) - peak, "peaks": peak}


def excess_of(sums: dict[str, Array]) -> Array:
    """The sum of the exponentials, less the peak's 1."""
    return at_least(sums["tail"] + (sums["peaks"] - 1.0), 0.0)


def mass_of(tile: Tile, like: Array) -> Array:
    """A tile's labels, less what rounding has left below 0."""
    return at_least(tile["labels"].astype(like.dtype), 0.0)


def poison_of_labels(row: Row, mass: Array) -> Array:
    """NaN if a label is too far below 0 in a row whose `mass_of` sums to `mass`, or else 1."""
    found = row.max(lambda tile: {"lack": unmasked(tile, -tile["labels"].astype(mass.dtype))})
    return poison(is_mass(-found["lack"], mass), mass)


def share_of_each_class(row: Row, smoothing: Array) -> Array:
    """Smoothing spreads over the unmasked classes, as if the others were sliced away."""
    if Key.CLASS_MASK not in row.names:
        return smoothing * (1 / max(row.size, 1))
    kept = row.sum(lambda tile: {"kept": tile[Key.CLASS_MASK].astype(smoothing.dtype)})["kept"]
    return smoothing / at_least(kept, 1.0)
