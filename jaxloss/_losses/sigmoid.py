"""Losses on independent logits: binary and multi-label classification."""

import numbers
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from jax import Array

from jaxloss._cotangent import watching_cotangent
from jaxloss._formulas import sigmoid
from jaxloss._inputs import arrays, values
from jaxloss._inputs.entry import entry
from jaxloss._positives import Positives
from jaxloss._terms import ElementTerms
from jaxloss._types import Implementation, Input, Reduction


def sigmoid_binary_cross_entropy(
    logits: Input,
    labels: Input | Positives,
    *,
    pos_weight: Input | None = None,
    label_smoothing: Input = 0.0,
    log_d_trick: bool = False,
    unjoined_lr_loss: bool = False,
    reduction: Reduction = "none",
    weights: Input | None = None,
    where: Input | None = None,
    normalizer: Input | None = None,
    axis: int | Sequence[int] | None = None,
    implementation: Implementation = None,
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
        pos_weight: Weight of the positive part: a scalar, or `[C]` for the last axis.
        label_smoothing: `s` in [0, 1] replaces `y` by `y * (1 - s) + s / 2`.
        log_d_trick: Caffe2's non-saturating generator loss for GANs.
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
    variant = sigmoid.log_d_trick if log_d_trick else sigmoid.unjoined
    return _sigmoid_loss(
        formula=variant if log_d_trick or unjoined_lr_loss else sigmoid.plain,
        logits=logits,
        labels=labels,
        pos_weight=pos_weight,
        smoothing=values.option("label_smoothing", label_smoothing, values.FRACTION, neutral=0),
        reduction=reduction,
        weights=weights,
        where=where,
        normalizer=normalizer,
        axis=axis,
        implementation=implementation,
    )


def sigmoid_focal_loss(
    logits: Input,
    labels: Input | Positives,
    *,
    alpha: Input | None = None,
    gamma: Input = 2.0,
    reduction: Reduction = "none",
    weights: Input | None = None,
    where: Input | None = None,
    normalizer: Input | None = None,
    axis: int | Sequence[int] | None = None,
    implementation: Implementation = None,
) -> Array:
    """Sigmoid cross-entropy that turns away from easy examples.

    One term is `alpha_t * (1 - p_t) ** gamma * cross_entropy`, where
    `p_t = y * p + (1 - y) * (1 - p)` and `alpha_t = y * alpha + (1 - y) * (1 - alpha)`.
    The gradient is finite for every `gamma`.

    Args:
        logits: Any shape.
        labels: In [0, 1], with the shape of `logits` or a scalar; or `Positives`.
        alpha: Share of the weight given to positives, in [0, 1]: a scalar, or `[C]` for
            the last axis. None weighs both classes by 1.
        gamma: At least 0: a scalar or `[C]`. 0 gives plain cross-entropy.

    Returns:
        The shape of `logits`, less the axes that `reduction` runs over.

    Examples:
        >>> print(f"{jaxloss.sigmoid_focal_loss(0.0, 1, alpha=0.25):.5f}")
        0.04332
    """
    gamma = values.option("gamma", gamma, values.NOT_NEGATIVE)
    whole = isinstance(gamma, numbers.Real) and gamma in range(2, 9)
    return _sigmoid_loss(
        formula=_focal_with_power(gamma) if whole else sigmoid.focal,
        logits=logits,
        labels=labels,
        alpha=values.option("alpha", alpha, values.FRACTION),
        gamma=None if whole else gamma,
        reduction=reduction,
        weights=weights,
        where=where,
        normalizer=normalizer,
        axis=axis,
        implementation=implementation,
    )


@cache  # The same object each time, or every call would compile again.
def _focal_with_power(gamma: float) -> Callable[..., Any]:
    return partial(sigmoid.focal, gamma=int(gamma))


@watching_cotangent
@entry
def _sigmoid_loss(
    formula: Callable[..., Any],
    logits: Any,
    labels: Any,
    pos_weight: Any = None,
    smoothing: Any = None,
    alpha: Any = None,
    gamma: Any = None,
    **options: Any,
) -> tuple[Array, values.Findings]:
    terms = ElementTerms(
        arrays.predictions("logits", logits), labels, takes_positives=True, **options
    )
    terms.add_scalar("smoothing", "label_smoothing", smoothing, values.FRACTION)
    per_class = [
        ("pos_weight", pos_weight, values.NOT_NEGATIVE),
        ("alpha", alpha, values.FRACTION),
        ("gamma", gamma, values.NOT_NEGATIVE),
    ]
    for name, value, domain in per_class:
        if value is not None:
            value = arrays.scalar_or_per_class(name, value, terms.shape)
            terms.add_option(name, name, value, domain)
    return terms.reduce(formula)
