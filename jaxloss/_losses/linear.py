"""Losses that are `LinearLogits` and another loss in one call."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._core import mesh
from jaxloss._core.formula import Term
from jaxloss._core.linear_logits import LinearLogits
from jaxloss._core.options import AxisName, Implementation, Input, Options, explains_options
from jaxloss._core.sparse_labels import Positives
from jaxloss._losses.one_label import softmax_cross_entropy_with_integer_labels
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
    implementation: Implementation = None,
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
        implementation=implementation,
    )


def siglip_loss(
    image_embeddings: Input,
    text_embeddings: Input,
    *,
    scale: Input,
    bias: Input,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """SigLIP's pairwise sigmoid loss, without the matrix of all pairs.

    With `z = scale * (image @ text.T) + bias`, the loss is
    `(sum(softplus(-z[i, i])) + sum(softplus(z[i, j]) for j != i)) / N`. It neither
    normalises the embeddings nor exponentiates `scale`.

    Args:
        image_embeddings: `[N, D]`.
        text_embeddings: `[N, D]`. Row `i` is the only positive of image `i`.
        scale: A scalar.
        bias: A scalar.
        axis_name: Inside `shard_map`, the mesh axis that the pairs are split over. The
            result is then the loss of the global batch, on every device.

    Returns:
        A scalar.

    Examples:
        >>> print(f"{jaxloss.siglip_loss(jnp.eye(4), jnp.eye(4), scale=10.0, bias=-5.0):.4f}")
        0.0269
    """
    images, texts, own_text = _pairs(image_embeddings, text_embeddings, axis_name)
    bias = arguments.scalar("bias", arguments.as_array("bias", bias))
    return compute(
        SIGMOID,
        {"reduction": "batchmean", "implementation": implementation},
        logits=LinearLogits(images, texts.T, scale=scale, bias=bias),
        labels=Positives(own_text[:, None]),
        ring_name=axis_name,
    )


def clip_loss(
    image_embeddings: Input,
    text_embeddings: Input,
    *,
    scale: Input,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """CLIP's contrastive loss, without the matrix of all pairs.

    The mean of the image-to-text and the text-to-image cross-entropies of
    `scale * (image @ text.T)`. It neither normalises the embeddings nor exponentiates `scale`.

    Args:
        image_embeddings: `[N, D]`.
        text_embeddings: `[N, D]`. Row `i` is the only match of image `i`.
        scale: A scalar.
        axis_name: Inside `shard_map`, the mesh axis that the pairs are split over. The
            result is then the loss of the global batch, on every device.

    Returns:
        A scalar.

    Examples:
        >>> print(f"{jaxloss.clip_loss(jnp.eye(4), jnp.eye(4), scale=2.0):.4f}")
        0.3408
    """
    images, texts, own = _pairs(image_embeddings, text_embeddings, axis_name)
    scale = arguments.as_array("scale", scale)
    return _clip(images, texts, own, scale, mesh.as_shards(axis_name), implementation)


@partial(jax.jit, static_argnums=(4, 5))
def _clip(
    images: Array,
    texts: Array,
    own: Array,
    scale: Array,
    shards: mesh.Shards,
    implementation: Implementation,
) -> Array:
    dtype = (
        images.dtype if images.dtype == texts.dtype else arguments.arithmetic_dtype([images, texts])
    )
    if images.shape[0] == 0:
        return jnp.array(jnp.nan, arguments.arithmetic_dtype([images, texts]))

    def choosing(sides: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        logits = LinearLogits(sides[0], lax.all_gather(sides[1], shards, tiled=True).T, scale=scale)
        options: Options = {"reduction": "mean", "implementation": implementation}
        return sides[::-1], softmax_cross_entropy_with_integer_labels(logits, own, **options)

    # A loop, so that the two directions share their memory.
    _, losses = lax.scan(choosing, (images.astype(dtype), texts.astype(dtype)), length=2)
    return lax.pmean(losses.mean(), shards)


def _pairs(image_embeddings: Input, text_embeddings: Input, axis_name: AxisName) -> list[Array]:
    """Both sets of embeddings, and the index of each pair in the global batch."""
    given = {"image_embeddings": image_embeddings, "text_embeddings": text_embeddings}
    images, texts = (arguments.floats(k, arguments.as_array(k, v)) for k, v in given.items())
    if images.ndim != 2 or images.shape != texts.shape:
        raise ValueError(
            "image_embeddings and text_embeddings must both be [N, D], one row for each pair, "
            f"but they have shapes {images.shape} and {texts.shape}."
        )
    shards, count = mesh.as_shards(axis_name), images.shape[0]
    # Without `check_vma`, not even a device's own index is known to vary.
    first = mesh.first_index(count, shards)
    if not mesh.varying_axes(first) <= mesh.varying_axes(images) & mesh.varying_axes(texts):
        raise mesh.not_split_error(axis_name, "the embeddings", "the pairs")
    return [images, texts, first + jnp.arange(count, dtype=jnp.int32)]
