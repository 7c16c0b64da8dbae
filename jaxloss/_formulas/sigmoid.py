"""Sigmoid losses. Each returns its terms and their slopes in the logits.

All of them rest on one exponential, `exp(-|x|)`, which cannot overflow. Nothing
close to 1 is ever subtracted from 1, so the tails keep their relative accuracy.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxloss._formulas.domains import binary_labels
from jaxloss._formulas.numerics import Divide, log1p_unit, times


class _Folded(NamedTuple):
    """A logit as its side of zero, its distance from zero, and `exp(-distance)`."""

    positive: Array
    distance: Array
    tail: Array

    def signed(self, value: Array) -> Array:
        return jnp.where(self.positive, value, -value)

    def sides(self, up: Array, down: Array) -> tuple[Array, Array]:
        """Sorts two weights into the one that the logit agrees with, and the other."""
        return jnp.where(self.positive, up, down), jnp.where(self.positive, down, up)


def _fold(logits: Array) -> _Folded:
    # JAX differentiates abs at 0 as on the positive side. With every select on that side
    # too, the formulas are one smooth branch there, and all their derivatives are right.
    distance = jnp.abs(logits)
    return _Folded(logits >= 0, distance, jnp.exp(-distance))


def _softplus_mix(
    x: _Folded, up: Array, down: Array, divide: Divide, convex: bool = False
) -> tuple[Array, Array]:
    """`up * softplus(-x) + down * softplus(x)`: every variant. `convex` weights sum to 1."""
    right, wrong = x.sides(up, down)
    value = (1.0 if convex else up + down) * log1p_unit(x.tail) + times(wrong, x.distance)
    return value, divide(x.signed(wrong - right * x.tail), 1.0 + x.tail)


def hard(
    logits: Array,
    at_positives: Callable[[Callable[[Array], Array], Array], Array],
    pos_weight: Array | None = None,
    divide: Divide = jnp.divide,
) -> tuple[Array, Array]:
    """With labels of 0 or 1 one softplus is left, at two thirds of the instructions.

    `at_positives(change, array)` applies `change` where the label is 1. A kernel that
    knows how few those are can skip most of that work.
    """
    x = _fold(at_positives(jnp.negative, logits))
    value = log1p_unit(x.tail) + jnp.where(x.positive, x.distance, 0.0)
    slope = divide(jnp.where(x.positive, 1.0, x.tail), 1.0 + x.tail)
    if pos_weight is None:
        return value, at_positives(jnp.negative, slope)
    value = at_positives(lambda value: times(pos_weight, value), value)
    return value, at_positives(lambda slope: -pos_weight * slope, slope)


def _smoothed(labels: Array, smoothing: Array | None, like: Array) -> tuple[Array, Array]:
    """The smoothed `y` and `1 - y`."""
    yes = binary_labels(labels, like)
    no = 1.0 - yes
    if smoothing is None:
        return yes, no
    return yes * (1.0 - smoothing) + smoothing * 0.5, no * (1.0 - smoothing) + smoothing * 0.5


def plain(
    predictions: Array,
    labels: Array,
    pos_weight: Array | None = None,
    smoothing: Array | None = None,
    divide: Divide = jnp.divide,
) -> tuple[Array, Array]:
    if labels.dtype == jnp.bool_ and smoothing is None:
        return hard(predictions, lambda f, a: jnp.where(labels, f(a), a), pos_weight, divide)
    yes, no = _smoothed(labels, smoothing, predictions)
    up = yes if pos_weight is None else pos_weight * yes
    return _softplus_mix(_fold(predictions), up, no, divide, convex=pos_weight is None)


def log_d_trick(
    predictions: Array, labels: Array, smoothing: Array | None = None, divide: Divide = jnp.divide
) -> tuple[Array, Array]:
    yes, no = _smoothed(labels, smoothing, predictions)
    return _softplus_mix(_fold(predictions), yes - no, jnp.zeros_like(yes), divide)


def unjoined(
    predictions: Array, labels: Array, smoothing: Array | None = None, divide: Divide = jnp.divide
) -> tuple[Array, Array]:
    # -y x = y softplus(-x) - y softplus(x)
    yes, no = _smoothed(labels, smoothing, predictions)
    return _softplus_mix(_fold(predictions), yes, no - yes, divide)


def focal(
    predictions: Array,
    labels: Array,
    gamma: Array | int,
    alpha: Array | None = None,
    divide: Divide = jnp.divide,
) -> tuple[Array, Array]:
    yes, no = _smoothed(labels, None, predictions)
    x = _fold(predictions)
    larger = divide(jnp.ones_like(x.tail), 1.0 + x.tail)  # Of the two probabilities.
    entropy, entropy_slope = _softplus_mix(x, yes, no, lambda top, _: top * larger, convex=True)
    right, wrong = x.sides(yes, no)
    miss = (wrong + right * x.tail) * larger  # 1 - p_t
    miss_slope = (no - yes) * x.tail * larger * larger

    if isinstance(gamma, int):  # A small whole power, 2 or more, needs no logarithm.
        lower_power = miss if gamma == 2 else miss ** (gamma - 1)
        focus, focus_slope = lower_power * miss, gamma * lower_power * miss_slope
    else:
        # miss ** (gamma - 1) overflows for gamma < 1, but miss_slope / miss is at most 1.
        vanished = miss <= 0
        safe = jnp.where(vanished, 1.0, miss)
        focus = jnp.where(vanished & (gamma != 0), 0.0, jnp.exp(gamma * jnp.log(safe)))
        focus_slope = gamma * focus * (miss_slope / safe)

    value = focus * entropy
    slope = focus * entropy_slope + times(focus_slope, entropy)
    if alpha is None:
        return value, slope
    balance = alpha * yes + (1.0 - alpha) * no
    return times(balance, value), balance * slope
