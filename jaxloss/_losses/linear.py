"""The sigmoid loss of a last layer, with one term for each example."""

from __future__ import annotations

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxloss._core.formula import Term
from jaxloss._core.linear_logits import LinearLogits
from jaxloss._core.options import MEMORY_LIMIT, AxisName, Implementation, Input, explains_options
from jaxloss._core.sparse_labels import Positives
from jaxloss._losses.sigmoid import SIGMOID
from jaxloss._pipeline import arguments
from jaxloss._pipeline.loss import compute

_SIGMOID_OF_EACH_EXAMPLE = dataclasses.replace(SIGMOID, term=Term.SUM)


@explains_options
def linear_sigmoid_cross_entropy(
    features: Input,
    kernel: Input,
    labels: Positives,
    *,
    bias: Input | None = None,
    scale: Input | None = None,
    pos_weight: Input | None = None,
    reduction: Literal["sum", "mean", "batchmean", "weighted_mean"] = "mean",
    weights: Input | None = None,
    where: Input | None = None,
    normalizer: Input | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
    memory_limit: int = MEMORY_LIMIT,
) -> Array:
    """Sigmoid cross-entropy of `scale * (features @ kernel) + bias`, without those logits.

    One term is an example's sum over the classes, so `weights` and `where` have one value
    for each example. Memory does not grow with examples times classes. Gradients reach
    every float argument.

    Args:
        features: `[..., D]`.
        kernel: `[D, C]`, as in Flax's `Dense`. float32 follows JAX's matmul precision.
        labels: `Positives` with indices `[..., K]`.
        bias: A scalar or `[C]`.
        scale: A scalar.
        pos_weight: Weight of the positives: a scalar or `[C]`.

    Returns:
        A scalar.

    Examples:
        >>> features, kernel = jnp.ones((2, 8)), jnp.zeros((8, 1000))
        >>> labels = jaxloss.Positives([[3, 999], [7, -1]])
        >>> print(f"{jaxloss.linear_sigmoid_cross_entropy(features, kernel, labels):.1f}")
        693.1
    """
    if not isinstance(labels, Positives):
        raise TypeError(
            f"labels must be jaxloss.Positives(indices), but is {type(labels).__name__}. "
            "For dense labels pass LinearLogits to sigmoid_binary_cross_entropy."
        )
    arguments.require_choice("reduction", reduction, ("sum", "mean", "batchmean", "weighted_mean"))
    features = arguments.as_array("features", features)
    if reduction == "batchmean" and jnp.ndim(features) == 1:
        reduction = "mean"  # A lone feature vector is a batch of one.
    return compute(
        _SIGMOID_OF_EACH_EXAMPLE,
        {"reduction": reduction, "weights": weights, "normalizer": normalizer},
        logits=LinearLogits(features, kernel, bias=bias, scale=scale),
        labels=labels,
        pos_weight=pos_weight,
        where=where,
        axis_name=axis_name,
        implementation=implementation,
        memory_limit=memory_limit,
    )
