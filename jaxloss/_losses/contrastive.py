"""Losses that compare every image with every text, without the matrix of all pairs."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._core import mesh
from jaxloss._core.linear_logits import LinearLogits
from jaxloss._core.options import MEMORY_LIMIT, AxisName, Implementation, Input, checks_keywords
from jaxloss._core.sparse_labels import Positives
from jaxloss._losses.both_ways import Call, Pairs, both_ways
from jaxloss._losses.sigmoid import SIGMOID
from jaxloss._pipeline import arguments
from jaxloss._pipeline.loss import compute


@checks_keywords
def siglip_loss(
    image_embeddings: Input,
    text_embeddings: Input,
    *,
    scale: Input,
    bias: Input,
    axis_name: AxisName = None,
    implementation: Implementation = None,
    memory_limit: int = MEMORY_LIMIT,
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
        {"reduction": "batchmean", "implementation": implementation, "memory_limit": memory_limit},
        logits=LinearLogits(images, texts.T, scale=scale, bias=bias),
        labels=Positives(own_text[:, None]),
        ring_name=axis_name,
    )


@checks_keywords
def clip_loss(
    image_embeddings: Input,
    text_embeddings: Input,
    *,
    scale: Input,
    axis_name: AxisName = None,
    implementation: Implementation = None,
    memory_limit: int = MEMORY_LIMIT,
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
    scale = arguments.floats("scale", arguments.as_array("scale", scale))
    if images.shape[0] == 0:
        return jnp.array(jnp.nan, arguments.arithmetic_dtype([images, texts]))
    if (split := jax.typeof(images).sharding).mesh.explicit_axes:
        texts = jax.sharding.reshard(texts, split)  # The two directions' statistics must meet.
    precision, x64 = jax.config.jax_default_matmul_precision, jax.config.jax_enable_x64
    call = Call(mesh.as_shards(axis_name), implementation, memory_limit, precision, x64)
    return both_ways(call, Pairs(own, images, texts, scale))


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
