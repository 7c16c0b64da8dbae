"""Softmax losses with one class index for each example.

The label is left out of the denominator's sum, so a confident, correct example keeps its small
loss and gradient. Each `forward` also saves the coefficients of its gradient: see `_Softmax.saved`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Unpack

import jax.numpy as jnp
from jax import Array

from jaxloss._core.domains import NOT_NEGATIVE
from jaxloss._core.formula import (
    Formula,
    OneLabel,
    Operand,
    Role,
    Row,
    Term,
    Tile,
    class_weights_of,
    one_label_rule,
    unmasked,
)
from jaxloss._core.linear_logits import LinearLogits
from jaxloss._core.numerics import at_least, log1p, lowest, power, surprise_per_miss, times
from jaxloss._core.options import Axis, AxisName, Input, Options, Statistic, explains_options
from jaxloss._losses.softmax import (
    WEIGHTS_AND_SMOOTHING,
    apart_from_peak,
    excess_of,
    share_of_each_class,
)
from jaxloss._pipeline.loss import compute


@explains_options
def softmax_cross_entropy_with_integer_labels(
    logits: Input | LinearLogits,
    labels: Input,
    axis: Axis = -1,
    where: Input | None = None,
    *,
    class_weights: Input | None = None,
    label_smoothing: Input = 0.0,
    ignore_index: int | None = None,
    z_loss: Input = 0.0,
    statistics: Sequence[Statistic] | None = None,
    axis_name: AxisName = None,
    **options: Unpack[Options],
) -> Any:
    """`softmax_cross_entropy` with one-hot labels, which are never built.

    One term is `-log_softmax(x)[label] + z_loss * logsumexp(x) ** 2`.

    Args:
        logits: `[..., C]`.
        labels: Class indices in [0, C), `[...]` or with the class axis at size 1. With a
            tuple `axis` they index the flattened classes.
        class_weights: `[C]`. They enter the divisor of `"weighted_mean"`, not of `"mean"`.
        label_smoothing: `s` in [0, 1] moves that share of the label evenly onto the
            unmasked classes.
        ignore_index: Examples with this label are masked.
        z_loss: At least 0. Keeps the logits from drifting by pulling `logsumexp` to 0.
        statistics: Names among `"log_prob"` (of the label), `"logsumexp"`, `"entropy"` and
            `"prediction"` (the first argmax, int32). Each has one value for each example,
            free of weights, smoothing and `z_loss`, and 0 where the example is masked. The
            float ones are differentiable.

    Returns:
        One term for each example, or a scalar after a reduction. With `statistics`, a pair
        of that and a dict, as `has_aux=True` expects.

    Examples:
        >>> loss = jaxloss.softmax_cross_entropy_with_integer_labels(
        ...     jnp.zeros((3, 4)), [2, -100, 0], ignore_index=-100, reduction="mean"
        ... )
        >>> print(f"{loss:.4f}")
        1.3863
    """
    return compute(_INTEGER, **locals())


class _Softmax(NamedTuple):
    """A softmax with its label set apart. Logits are less their maximum, `peak`."""

    row: Row
    labels: Array
    peak: Array
    logits: Callable[[Tile], Array]
    others: Callable[[Tile], Array]  # The exponentials, with 0 at the label.
    sums: dict[str, Array]
    label_tile: Tile
    own: Array  # The label's exponential.
    total: Array
    log_total: Array

    @property
    def log_prob(self) -> Array:
        return self.logits(self.label_tile) - self.log_total

    @property
    def missing(self) -> Array:
        """1 less the label's probability, without the subtraction. A row of -inf has lost all."""
        return jnp.where(self.own == 0, 1.0, self.sums["rest"] / self.total)

    @property
    def entropy(self) -> Array:
        """From sums of its own, which set the peak apart: the label need not be the peak."""
        return at_least(log1p(excess_of(self.sums)) + self.mean_drop, 0.0)

    @property
    def mean_drop(self) -> Array:
        """How far a class that is drawn from the softmax lies below the peak."""
        return self.sums["drop"] / (1.0 + excess_of(self.sums))

    def saved(
        self, surprise: Array | float, logsumexp: Array | float = 0.0, **more: Any
    ) -> OneLabel:
        """For a loss with these slopes in `-log_prob` and in `logsumexp`."""
        of_others = (surprise + logsumexp) / self.total
        at_label = logsumexp * (self.own / self.total) - surprise * self.missing
        return OneLabel(self.row, self.labels, self.others, of_others, at_label, **more)


def _softmax(row: Row, labels: Array, smooths: bool = False, has_entropy: bool = False) -> _Softmax:
    (peak,), (logits,) = row.centred("logits")

    def others(tile: Tile) -> Array:
        return row.replaced(tile, jnp.exp(logits(tile)), labels, 0.0)

    def summands(tile: Tile) -> dict[str, Array]:
        x, found = logits(tile), {"rest": others(tile)}
        if has_entropy:
            found.update(apart_from_peak(x), drop=jnp.exp(x) * -_finite(x))
        if smooths and "class_weights" in tile:
            weights = class_weights_of(tile)
            # The mass shows an infinite weight. Here it would be NaN at the peak.
            found.update(mass=weights, gap=times(jnp.minimum(weights, -lowest(x.dtype)), -x))
        elif smooths:
            found.update(gap=unmasked(tile, -x))
        return found

    sums, label_tile = row.sum(summands), row.at(labels)
    own = jnp.exp(logits(label_tile))
    excess = at_least(sums["rest"] + (own - 1.0), 0.0)
    parts = row, labels, peak, logits, others, sums, label_tile, own
    return _Softmax(*parts, total=1.0 + excess, log_total=log1p(excess))


def _integer_forward(
    row: Row,
    labels: Array,
    label_smoothing: Array | None = None,
    z_loss: Array | None = None,
    statistics: Sequence[str] = (),
) -> tuple[Array, OneLabel]:
    softmax = _softmax(row, labels, label_smoothing is not None, "entropy" in statistics)
    logsumexp, hard = softmax.peak + softmax.log_total, class_weights_of(softmax.label_tile)
    hard *= 1.0 if label_smoothing is None else 1.0 - label_smoothing
    loss = times(hard, softmax.log_total - softmax.logits(softmax.label_tile))
    pull, share = jnp.zeros_like(loss), None  # `pull` is the slope in `logsumexp`.
    if label_smoothing is not None:
        share = share_of_each_class(row, label_smoothing)
        pull = times(share, softmax.sums["mass"]) if "mass" in softmax.sums else label_smoothing
        loss += times(share, softmax.sums["gap"]) + pull * softmax.log_total
    if z_loss is not None:
        loss += times(z_loss, logsumexp * logsumexp)
        pull += 2.0 * times(z_loss, logsumexp)

    found = {"log_prob": softmax.log_prob, "logsumexp": _logsumexp(softmax)}
    if "entropy" in statistics:
        found["entropy"] = softmax.entropy
    if "prediction" in statistics:
        found["prediction"] = row.argmax(softmax.peak)
    return loss, softmax.saved(hard, pull, share=share, statistics=found)


def _logsumexp(softmax: _Softmax) -> Array:
    is_empty = softmax.own + softmax.sums["rest"] == 0
    return jnp.where(is_empty, -jnp.inf, softmax.peak + softmax.log_total)


def _log_prob_forward(row: Row, labels: Array) -> tuple[Array, OneLabel]:
    softmax = _softmax(row, labels)
    return softmax.log_prob, softmax.saved(surprise=-1.0)


def _logsumexp_forward(row: Row, labels: Array) -> tuple[Array, OneLabel]:
    softmax = _softmax(row, labels)
    return _logsumexp(softmax), softmax.saved(surprise=0.0, logsumexp=1.0)


def _entropy_forward(row: Row, labels: Array) -> tuple[Array, _Softmax]:
    softmax = _softmax(row, labels, has_entropy=True)
    return softmax.entropy, softmax


def _entropy_rule(tile: Tile, cotangent: Array, saved: _Softmax) -> dict[str, Array]:
    x = saved.logits(tile)
    return {"logits": (cotangent / saved.total) * jnp.exp(x) * (-_finite(x) - saved.mean_drop)}


def _finite(logits: Array) -> Array:
    """Where the exponential is 0, a logit of -inf would make their product NaN."""
    return jnp.maximum(logits, lowest(logits.dtype) / 2)


_LOGITS_AND_INDICES = {
    "logits": Operand(Role.LOGITS),
    "labels": Operand(Role.EXAMPLE, hint="For dense labels use softmax_cross_entropy."),
}
_INTEGER = Formula(
    _integer_forward,
    one_label_rule,
    Term.ROW,
    _LOGITS_AND_INDICES
    | WEIGHTS_AND_SMOOTHING
    | {
        "z_loss": Operand(Role.SCALAR, NOT_NEGATIVE, neutral=0),
        "statistics": Operand(Role.SETTING),
    },
    statistics={
        "log_prob": Formula(_log_prob_forward, one_label_rule, Term.ROW, _LOGITS_AND_INDICES),
        "logsumexp": Formula(_logsumexp_forward, one_label_rule, Term.ROW, _LOGITS_AND_INDICES),
        "entropy": Formula(_entropy_forward, _entropy_rule, Term.ROW, _LOGITS_AND_INDICES),
        "prediction": None,
    },
)


@explains_options
def softmax_focal_loss(
    logits: Input | LinearLogits,
    labels: Input,
    *,
    gamma: Input = 2.0,
    class_weights: Input | None = None,
    ignore_index: int | None = None,
    axis: Axis = -1,
    where: Input | None = None,
    axis_name: AxisName = None,
    **options: Unpack[Options],
) -> Array:
    """Softmax cross-entropy that turns away from easy examples.

    One term is `-(1 - p) ** gamma * log(p)`, where `p` is the label's probability. The
    gradient is finite for every `gamma`.

    Args:
        logits: `[..., C]`.
        labels: Class indices in [0, C), `[...]` or with the class axis at size 1.
        gamma: A scalar, at least 0. 0 gives plain cross-entropy.
        class_weights: `[C]`. They enter the divisor of `"weighted_mean"`, not of `"mean"`.
        ignore_index: Examples with this label are masked.

    Returns:
        One term for each example, or a scalar after a reduction.

    Examples:
        >>> print(f"{jaxloss.softmax_focal_loss([0.0, 0.0], 1):.4f}")
        0.1733
    """
    return compute(_FOCAL, **locals())


def _focal_forward(row: Row, labels: Array, gamma: Array) -> tuple[Array, OneLabel]:
    softmax = _softmax(row, labels)
    surprise, miss = -softmax.log_prob, softmax.missing
    focus = class_weights_of(softmax.label_tile) * power(miss, gamma)
    hit = times(softmax.own / softmax.total, surprise_per_miss(surprise, miss))
    return times(focus, surprise), softmax.saved(surprise=focus * (1.0 + gamma * hit))


_FOCAL = Formula(
    _focal_forward,
    one_label_rule,
    Term.ROW,
    _LOGITS_AND_INDICES
    | {"gamma": Operand(Role.SCALAR, NOT_NEGATIVE), "class_weights": Operand(Role.CLASS)},
)
