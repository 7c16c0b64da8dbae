"""Cross-entropy on logits that compete: one class for each example."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from jaxloss._formulas import softmax
from jaxloss._inputs import arrays, values
from jaxloss._inputs.entry import entry
from jaxloss._terms import ClassTerms
from jaxloss._types import AxisName, Implementation, Input, Reduction


def softmax_cross_entropy(
    logits: Input,
    labels: Input,
    *,
    class_weights: Input | None = None,
    label_smoothing: Input = 0.0,
    reduction: Reduction = "none",
    weights: Input | None = None,
    where: Input | None = None,
    normalizer: Input | None = None,
    axis: int | Sequence[int] | None = -1,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """Softmax cross-entropy with dense labels.

    One term is `-sum(class_weights * y * log_softmax(x))`. A logit of -inf is harmless
    where its label is 0.

    Args:
        logits: `[..., C]`.
        labels: At least 0, `[..., C]`. They need not sum to 1.
        class_weights: `[C]`. They do not change the divisor of a mean.
        label_smoothing: `s` in [0, 1] replaces `y` by `y * (1 - s) + s / C`, where `C`
            counts the unmasked classes.

    Returns:
        One term for each example, or a scalar after a reduction.

    Examples:
        >>> logits = jnp.array([1.0, 0.0, -jnp.inf])
        >>> print(f"{jaxloss.softmax_cross_entropy(logits, [1, 0, 0]):.4f}")
        0.3133
    """
    return _softmax_cross_entropy(
        logits=logits,
        labels=labels,
        class_weights=class_weights,
        smoothing=values.option("label_smoothing", label_smoothing, values.FRACTION, neutral=0),
        reduction=reduction,
        weights=weights,
        where=where,
        normalizer=normalizer,
        axis=axis,
        axis_name=axis_name,
        implementation=implementation,
    )


def softmax_cross_entropy_with_integer_labels(
    logits: Input,
    labels: Input,
    *,
    class_weights: Input | None = None,
    label_smoothing: Input = 0.0,
    ignore_index: int | None = None,
    z_loss: Input = 0.0,
    reduction: Reduction = "none",
    weights: Input | None = None,
    where: Input | None = None,
    normalizer: Input | None = None,
    axis: int | Sequence[int] | None = -1,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """`softmax_cross_entropy` with one-hot labels, which are never built.

    One term is `-log_softmax(x)[label] + z_loss * logsumexp(x) ** 2`.

    Args:
        logits: `[..., C]`.
        labels: Integers in [0, C), `[...]` or `[..., 1]`. With a tuple `axis` they index
            the flattened classes.
        class_weights: `[C]`. They do not change the divisor of a mean.
        label_smoothing: `s` in [0, 1] moves that share of the label evenly onto the
            unmasked classes.
        ignore_index: Examples with this label are masked.
        z_loss: At least 0. Keeps the logits from drifting by pulling `logsumexp` to 0.

    Returns:
        One term for each example, or a scalar after a reduction.

    Examples:
        >>> loss = jaxloss.softmax_cross_entropy_with_integer_labels(
        ...     jnp.zeros((3, 4)), [2, -100, 0], ignore_index=-100, reduction="mean"
        ... )
        >>> print(f"{loss:.4f}")
        1.3863
    """
    return _softmax_cross_entropy_with_integer_labels(
        logits=logits,
        labels=labels,
        class_weights=class_weights,
        smoothing=values.option("label_smoothing", label_smoothing, values.FRACTION, neutral=0),
        ignore_index=ignore_index,
        z_loss=values.option("z_loss", z_loss, values.NOT_NEGATIVE, neutral=0),
        reduction=reduction,
        weights=weights,
        where=where,
        normalizer=normalizer,
        axis=axis,
        axis_name=axis_name,
        implementation=implementation,
    )


def _terms(logits: Any, class_weights: Any, smoothing: Any, **options: Any) -> ClassTerms:
    terms = ClassTerms(arrays.predictions("logits", logits), **options)
    terms.add_class_weights(class_weights)
    terms.add_scalar("smoothing", "label_smoothing", smoothing, values.FRACTION)
    return terms


@entry
def _softmax_cross_entropy(labels: Any, **arguments: Any) -> tuple[Array, values.Findings]:
    terms = _terms(**arguments)
    hint = "For indices use softmax_cross_entropy_with_integer_labels."
    terms.check("labels", terms.add_dense("labels", "labels", labels, hint), values.CLASS_MASS)
    return terms.reduce(softmax.dense_labels, row=True)


@entry
def _softmax_cross_entropy_with_integer_labels(
    labels: Any, ignore_index: int | None, z_loss: Any, **arguments: Any
) -> tuple[Array, values.Findings]:
    terms = _terms(**arguments)
    terms.add_indices(labels, ignore_index, "For dense labels use softmax_cross_entropy.")
    terms.add_scalar("z_loss", "z_loss", z_loss, values.NOT_NEGATIVE)
    return terms.reduce(softmax.integer_labels, row=True)
