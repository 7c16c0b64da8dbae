"""Losses on independent logits: binary and multi-label classification.

All of them rest on one exponential, `exp(-|x|)`, which cannot overflow. Nothing close to 1
is ever subtracted from 1, so the tails keep their relative accuracy.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Unpack

import jax.numpy as jnp
from jax import Array

from jaxloss._core.domains import BINARY_LABEL, FRACTION, NOT_NEGATIVE
from jaxloss._core.formula import Formula, Operand, Role, Term
from jaxloss._core.linear_logits import LinearLogits
from jaxloss._core.numerics import (
    at_least,
    exp,
    log,
    log1p_unit,
    lowest,
    power,
    reciprocal,
    surprise_per_miss,
    times,
)
from jaxloss._core.options import Axis, AxisName, Input, Options, explains_options
from jaxloss._core.sparse_labels import Positives
from jaxloss._pipeline.loss import compute

_LEAST_SPARED = 1e-18  # Its square is still a normal number.
_LOGITS_AND_LABELS = {
    "logits": Operand(Role.LOGITS),
    "labels": Operand(Role.ELEMENT, BINARY_LABEL),
}


@explains_options
def sigmoid_binary_cross_entropy(
    logits: Input | LinearLogits,
    labels: Input | Positives,
    *,
    pos_weight: Input | None = None,
    label_smoothing: Input = 0.0,
    log_d_trick: bool = False,
    unjoined_lr_loss: bool = False,
    axis: Axis = None,
    where: Input | None = None,
    axis_name: AxisName = None,
    **options: Unpack[Options],
) -> Array:
    """Binary cross-entropy of `sigmoid(logits)`, accurate at any logit.

    | variant | one term |
    |---|---|
    | plain | `pos_weight * y * softplus(-x) + (1 - y) * softplus(x)` |
    | `log_d_trick` | `(2y - 1) * softplus(-x)` |
    | `unjoined_lr_loss` | `(1 - y) * softplus(x) - y * x` |

    Args:
        logits: Any shape.
        labels: In [0, 1], with the shape of `logits` or a scalar; or `Positives`.
        pos_weight: Weight of the positive part: a scalar, `[C]` for the last axis, or an
            array of the logits' rank whose size-1 axes broadcast.
        label_smoothing: `s` in [0, 1] replaces `y` by `y * (1 - s) + s / 2`.
        log_d_trick: Caffe2's loss for GANs. On label 0 it is minus the loss of label 1, so
            a generator that maximises it does not saturate.
        unjoined_lr_loss: Caffe2's loss for delayed feedback, where every example is
            logged as a negative first and again as a positive if it converts.

    Returns:
        The shape of `logits`, less the axes that `reduction` runs over.

    Examples:
        >>> logits = jnp.array([0.0, 25.0, jnp.inf])
        >>> losses = jaxloss.sigmoid_binary_cross_entropy(logits, 1)
        >>> print(*(f"{loss:.4g}" for loss in losses))
        0.6931 1.389e-11 0
    """
    if log_d_trick and unjoined_lr_loss:
        raise ValueError("log_d_trick and unjoined_lr_loss are different losses; choose one.")
    if pos_weight is not None and (log_d_trick or unjoined_lr_loss):
        raise ValueError("pos_weight cannot be combined with log_d_trick or unjoined_lr_loss.")
    return compute(SIGMOID, **locals())


def _sigmoid_forward(
    logits: Array, labels: Array, pos_weight: Array | None = None, **variant: Any
) -> Array:
    if labels.dtype != jnp.bool_ or variant:
        return _fold(logits).mixture(*_shares(labels.astype(logits.dtype), pos_weight, **variant))
    # With labels of 0 or 1 one softplus is left, at two thirds of the instructions.
    loss = _fold(jnp.where(labels, -logits, logits)).softplus()
    return loss if pos_weight is None else times(jnp.where(labels, pos_weight, 1.0), loss)


def _sigmoid_rule(
    logits: Array, labels: Array, pos_weight: Array | None = None, **variant: Any
) -> Array:
    if labels.dtype != jnp.bool_ or variant:
        up, down, _ = _shares(labels.astype(logits.dtype), pos_weight, **variant)
        return _fold(logits).mixture_slope(up, down)
    slope = _fold(jnp.where(labels, -logits, logits)).sigmoid()
    return (
        jnp.where(labels, -slope, slope)
        if pos_weight is None
        else jnp.where(labels, -pos_weight, 1.0) * slope
    )


def _shares(
    yes: Array,
    pos_weight: Array | None,
    label_smoothing: Array | None = None,
    log_d_trick: bool = False,
    unjoined_lr_loss: bool = False,
) -> tuple[Array, Array, Array | float]:
    """How much a variant takes of `softplus(-x)`, of `softplus(x)`, and of both together."""
    no = 1.0 - yes
    if label_smoothing is not None:
        yes, no = (y * (1.0 - label_smoothing) + label_smoothing * 0.5 for y in (yes, no))
    if log_d_trick:
        return yes - no, jnp.zeros_like(yes), yes - no
    if unjoined_lr_loss:  # -y x = y softplus(-x) - y softplus(x)
        return yes, no - yes, no
    if pos_weight is None:
        return yes, no, 1.0
    yes = times(yes, pos_weight)
    return yes, no, yes + no


SIGMOID = Formula(
    _sigmoid_forward,
    _sigmoid_rule,
    Term.ELEMENT,
    _LOGITS_AND_LABELS
    | {
        "pos_weight": Operand(Role.CLASS, NOT_NEGATIVE),
        "label_smoothing": Operand(Role.SCALAR, FRACTION, neutral=0),
        "log_d_trick": Operand(Role.SETTING, neutral=False),
        "unjoined_lr_loss": Operand(Role.SETTING, neutral=False),
    },
)


@explains_options
def sigmoid_focal_loss(
    logits: Input | LinearLogits,
    labels: Input | Positives,
    *,
    alpha: Input | None = None,
    gamma: Input = 2.0,
    axis: Axis = None,
    where: Input | None = None,
    axis_name: AxisName = None,
    **options: Unpack[Options],
) -> Array:
    """Sigmoid cross-entropy that turns away from easy examples.

    One term is `alpha_t * (1 - p_t) ** gamma * cross_entropy`, where
    `p_t = y * p + (1 - y) * (1 - p)` and `alpha_t = y * alpha + (1 - y) * (1 - alpha)`.
    The gradient is finite for every `gamma`.

    Args:
        logits: Any shape.
        labels: In [0, 1], with the shape of `logits` or a scalar; or `Positives`.
        alpha: Share of the weight given to positives, in [0, 1]. None weighs both classes
            by 1. A scalar, `[C]` for the last axis, or an array of the logits' rank whose
            size-1 axes broadcast.
        gamma: At least 0, and shaped as `alpha` may be. 0 gives plain cross-entropy.

    Returns:
        The shape of `logits`, less the axes that `reduction` runs over.

    Examples:
        >>> print(f"{jaxloss.sigmoid_focal_loss(0.0, 1, alpha=0.25):.5f}")
        0.04332
    """
    return compute(_FOCAL, **locals())


def _focal_forward(
    logits: Array, labels: Array, gamma: Array | int, alpha: Array | None = None
) -> Array:
    x, yes = _fold(logits), labels.astype(logits.dtype)
    loss = _focus(x, yes, gamma)[0] * x.mixture(yes, 1.0 - yes, 1.0)
    return loss if alpha is None else times(_balance(yes, alpha), loss)


def _focal_rule(
    logits: Array, labels: Array, gamma: Array | int, alpha: Array | None = None
) -> Array:
    x, yes = _fold(logits), labels.astype(logits.dtype)
    focus, focus_slope = _focus(x, yes, gamma)
    entropy, entropy_slope = x.mixture(yes, 1.0 - yes, 1.0), x.mixture_slope(yes, 1.0 - yes)
    # Where the entropy is infinite, the focus has no slope.
    slope = focus * entropy_slope + focus_slope * jnp.minimum(entropy, -lowest(entropy.dtype))
    return slope if alpha is None else _balance(yes, alpha) * slope


def _balance(yes: Array, alpha: Array) -> Array:
    return alpha * yes + (1.0 - alpha) * (1.0 - yes)


def _focus(x: _Folded, yes: Array, gamma: Array | int) -> tuple[Array, Array]:
    """`(1 - p_t) ** gamma`, and its slope in the logit."""
    right, wrong = x.sides(yes, 1.0 - yes)
    miss = (wrong + right * x.tail) * x.likelier
    lean = ((1.0 - yes) - yes) * x.likelier * x.likelier  # The slope of `miss`, over `x.tail`.
    if isinstance(gamma, int):
        lower_power = power(miss, gamma - 1)
        return lower_power * miss, gamma * lower_power * (lean * x.tail)
    vanished = miss <= 0
    log_miss = log(jnp.where(vanished, 1.0, miss))
    focus = jnp.where(vanished & (gamma != 0), 0.0, exp(gamma * log_miss))
    # Dividing by a tiny `miss` would overflow in the second derivative.
    return focus, gamma * focus * lean * exp(-x.distance - log_miss)


_FOCAL = Formula(
    _focal_forward,
    _focal_rule,
    Term.ELEMENT,
    _LOGITS_AND_LABELS
    | {
        "alpha": Operand(Role.CLASS, FRACTION),
        # A small whole power needs no logarithm.
        "gamma": Operand(Role.CLASS, NOT_NEGATIVE, settings=range(2, 9)),
    },
)


@explains_options
def asymmetric_loss(
    logits: Input | LinearLogits,
    labels: Input | Positives,
    *,
    gamma_positive: Input = 0.0,
    gamma_negative: Input = 4.0,
    margin: Input = 0.05,
    axis: Axis = None,
    where: Input | None = None,
    axis_name: AxisName = None,
    **options: Unpack[Options],
) -> Array:
    """A focal loss for multi-label data, which turns away from easy negatives the most.

    One term is `-y * (1 - p) ** gamma_positive * log(p) - (1 - y) * m ** gamma_negative *
    log(1 - m)`, where `p = sigmoid(x)` and `m = max(p - margin, 0)`. The gradient also flows
    through the powers.

    Args:
        logits: Any shape.
        labels: In [0, 1], with the shape of `logits` or a scalar; or `Positives`.
        gamma_positive: A scalar, at least 0.
        gamma_negative: A scalar, at least 0.
        margin: A scalar in [0, 1]. A negative whose probability is below it costs nothing.

    Returns:
        The shape of `logits`, less the axes that `reduction` runs over.

    Examples:
        >>> print(*(f"{loss:.4f}" for loss in jaxloss.asymmetric_loss([0.0, 0.0, -4.0], [1, 0, 0])))
        0.6931 0.0245 0.0000
    """
    return compute(_ASYMMETRIC, **locals())


def _asymmetric_forward(logits: Array, labels: Array, **shape: Any) -> Array:
    yes, ((positive, _), (negative, _)) = labels.astype(logits.dtype), _two_sides(logits, **shape)
    return times(yes, positive) + times(1.0 - yes, negative)


def _asymmetric_rule(logits: Array, labels: Array, **shape: Any) -> Array:
    yes, ((_, positive), (_, negative)) = labels.astype(logits.dtype), _two_sides(logits, **shape)
    return yes * positive + (1.0 - yes) * negative


def _two_sides(
    logits: Array, gamma_positive: Array | int, gamma_negative: Array | int, margin: Array
) -> list[tuple[Array, Array]]:
    """The loss and its slope for a label of 1, and for a label of 0."""
    x = _fold(logits)
    mirrored = x._replace(positive=~x.positive)
    p, q, surprise = x.sigmoid(), mirrored.sigmoid(), mirrored.softplus()
    focus, highest = power(q, gamma_positive), -lowest(logits.dtype)
    is_plain = isinstance(gamma_positive, int) and gamma_positive == 0
    growth = q if is_plain else q + gamma_positive * (p * jnp.minimum(surprise, highest))
    positive = focus * surprise, -focus * growth

    # `1 - m` comes from `q`, which is exact where `p` is nearly 1.
    m, spared = at_least(p - margin, 0.0), at_least(q + margin, _LEAST_SPARED)
    inverse = reciprocal(spared)
    surprise = jnp.where(m < 0.5, log1p_unit(jnp.minimum(m * inverse, 2.0)), -log(spared))
    # Without a margin, `q` can underflow. The product is 0, and there for its slope.
    is_floored = (margin == 0) & (q < _LEAST_SPARED)
    surprise = jnp.where(is_floored, x.distance - margin * inverse, surprise)
    share = jnp.where(is_floored, 1.0, q * inverse)
    if isinstance(gamma_negative, int) and gamma_negative > 1:
        lower = power(m, gamma_negative - 1)
        focus, of_focus = lower * m, lower * surprise
    else:
        focus = jnp.where(p < margin, 0.0, power(m, gamma_negative))
        of_focus = focus * surprise_per_miss(surprise, m)
    slope = p * (focus * share + gamma_negative * (q * jnp.minimum(of_focus, highest)))
    return [positive, (focus * surprise, slope)]


_GAMMA = Operand(Role.SCALAR, NOT_NEGATIVE, settings=range(9))
_ASYMMETRIC = Formula(
    _asymmetric_forward,
    _asymmetric_rule,
    Term.ELEMENT,
    _LOGITS_AND_LABELS
    | {
        "gamma_positive": _GAMMA,
        "gamma_negative": _GAMMA,
        "margin": Operand(Role.SCALAR, FRACTION),
    },
)


class _Folded(NamedTuple):
    """A logit, folded at zero."""

    positive: Array
    distance: Array
    tail: Array  # exp(-distance)
    likelier: Array  # The larger of the two probabilities.

    def sides(self, up: Array, down: Array) -> tuple[Array, Array]:
        """Sorts two weights into the one that the logit agrees with, and the other."""
        return jnp.where(self.positive, up, down), jnp.where(self.positive, down, up)

    def softplus(self) -> Array:
        return log1p_unit(self.tail) + jnp.where(self.positive, self.distance, 0.0)

    def sigmoid(self) -> Array:
        return jnp.where(self.positive, 1.0, self.tail) * self.likelier

    def mixture(self, up: Array, down: Array, both: Array | float) -> Array:
        """`up * softplus(-x) + down * softplus(x)`, where `both` is `up + down`."""
        return both * log1p_unit(self.tail) + times(self.sides(up, down)[1], self.distance)

    def mixture_slope(self, up: Array, down: Array) -> Array:
        right, wrong = self.sides(up, down)
        outward = wrong - right * self.tail
        return jnp.where(self.positive, outward, -outward) * self.likelier


def _fold(logits: Array) -> _Folded:
    # JAX differentiates abs at 0 as on the positive side. With every select on that side
    # too, the formulas are one smooth branch there, and all their derivatives are right.
    distance = jnp.abs(logits)
    tail = exp(-distance)
    return _Folded(logits >= 0, distance, tail, reciprocal(1.0 + tail))
