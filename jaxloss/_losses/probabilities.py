"""PaddlePaddle's and Caffe2's cross-entropies on probabilities."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxloss._formulas import probabilities
from jaxloss._inputs import arrays, values
from jaxloss._inputs.entry import entry
from jaxloss._terms import ClassTerms, ElementTerms
from jaxloss._types import AxisName, Input, Reduction


def binary_cross_entropy(
    probs: Input,
    labels: Input,
    *,
    reduction: Reduction = "none",
    weights: Input | None = None,
    where: Input | None = None,
    normalizer: Input | None = None,
    axis: int | Sequence[int] | None = None,
) -> Array:
    """Binary cross-entropy on probabilities, as PaddlePaddle's `bce_loss`.

    One term is `(y - 1) * max(log(1 - p), -100) - y * max(log(p), -100)`, and its
    gradient in `p` is `(p - y) / max(p * (1 - p), 1e-12)`. If you have the logits,
    prefer `sigmoid_binary_cross_entropy`: a saturated sigmoid passes no gradient on.

    Args:
        probs: In [0, 1], any shape.
        labels: In [0, 1], with the shape of `probs` or a scalar.

    Returns:
        The shape of `probs`, less the axes that `reduction` runs over.

    Examples:
        >>> loss, slope = jax.value_and_grad(jaxloss.binary_cross_entropy)(0.0, 1)
        >>> print(f"{loss:g} {slope:g}")
        100 -1e+12
    """
    return _binary_cross_entropy(
        probs=probs,
        labels=labels,
        reduction=reduction,
        weights=weights,
        where=where,
        normalizer=normalizer,
        axis=axis,
    )


def label_cross_entropy(
    probs: Input,
    labels: Input,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "none",
    weights: Input | None = None,
    where: Input | None = None,
    normalizer: Input | None = None,
    axis: int | Sequence[int] | None = -1,
    axis_name: AxisName = None,
) -> Array:
    """Cross-entropy of class probabilities and integer labels, as Caffe2's `LabelCrossEntropy`.

    One term is `-log(max(p[label], 1e-20))`. Its gradient is `-1 / max(p[label], 1e-20)`
    at the label and 0 elsewhere. Under `jit` only `p[label]` is read, so only it can make
    the term NaN.

    Args:
        probs: In [0, 1], `[..., C]`.
        labels: Integers in [0, C), `[...]` or `[..., 1]`.
        ignore_index: Examples with this label are masked.

    Returns:
        One term for each example, or a scalar after a reduction.

    Examples:
        >>> print(f"{jaxloss.label_cross_entropy([0.25, 0.75], 0):.4f}")
        1.3863
    """
    return _label_cross_entropy(
        probs=probs,
        labels=labels,
        ignore_index=ignore_index,
        reduction=reduction,
        weights=weights,
        where=where,
        normalizer=normalizer,
        axis=axis,
        axis_name=axis_name,
    )


def categorical_cross_entropy(
    probs: Input,
    labels: Input,
    *,
    reduction: Reduction = "none",
    weights: Input | None = None,
    where: Input | None = None,
    normalizer: Input | None = None,
    axis: int | Sequence[int] | None = -1,
    axis_name: AxisName = None,
) -> Array:
    """Cross-entropy of class probabilities and dense labels, as Caffe2's `CrossEntropy`.

    One term is `-sum(y * log(max(p, 1e-20)))`, and its gradient is `-y / max(p, 1e-20)`.

    Args:
        probs: In [0, 1], `[..., C]`.
        labels: At least 0, `[..., C]`. They need not sum to 1.

    Returns:
        One term for each example, or a scalar after a reduction.

    Examples:
        >>> print(f"{jaxloss.categorical_cross_entropy([0.25, 0.75], [0.5, 0.5]):.4f}")
        0.8370
    """
    return _categorical_cross_entropy(
        probs=probs,
        labels=labels,
        reduction=reduction,
        weights=weights,
        where=where,
        normalizer=normalizer,
        axis=axis,
        axis_name=axis_name,
    )


def make_two_class(probs: Input) -> Array:
    """Stacks `1 - p` and `p` on a new last axis, as Caffe2's `MakeTwoClass`.

    Args:
        probs: Any shape `[...]`. The range is not checked.

    Returns:
        `[..., 2]`, in float32 or wider, so that `1 - p` is not rounded to half precision.

    Examples:
        >>> print(jaxloss.make_two_class([0.25, 1.0]))
        [[0.75 0.25]
         [0.   1.  ]]
    """
    return _make_two_class(probs=probs)


@entry
def _binary_cross_entropy(probs: Any, labels: Any, **options: Any) -> tuple[Array, values.Findings]:
    probs = arrays.predictions("probs", probs)
    terms = ElementTerms(probs, labels, implementation="xla", **options)
    terms.check("probs", probs, values.PROBABILITY)
    return terms.reduce(probabilities.binary)


@entry
def _label_cross_entropy(
    probs: Any, labels: Any, ignore_index: int | None, **options: Any
) -> tuple[Array, values.Findings]:
    terms = ClassTerms(arrays.predictions("probs", probs), implementation="xla", **options)
    terms.add_indices(labels, ignore_index, "For dense labels use categorical_cross_entropy.")
    terms.check("probs", terms.operands["predictions"], values.CLASS_PROBABILITY)
    return terms.reduce(probabilities.label, row=True)


@entry
def _categorical_cross_entropy(
    probs: Any, labels: Any, **options: Any
) -> tuple[Array, values.Findings]:
    terms = ClassTerms(arrays.predictions("probs", probs), implementation="xla", **options)
    labels = terms.add_dense("labels", "labels", labels, "For indices use label_cross_entropy.")
    terms.check("labels", labels, values.CLASS_MASS)
    terms.check("probs", terms.operands["predictions"], values.CLASS_PROBABILITY)
    return terms.reduce(probabilities.categorical, row=False)


@entry
def _make_two_class(probs: Any) -> tuple[Array, values.Findings]:
    p = arrays.predictions("probs", probs)
    p = p.astype(arrays.arithmetic_dtype([p]))
    return jnp.stack([1 - p, p], axis=-1), {}
