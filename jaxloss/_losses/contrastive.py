"""Losses that compare every image with every text, without the matrix of all pairs."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jaxloss._core.options import MEMORY_LIMIT, AxisName, Implementation, Input, checks_keywords
from jaxloss._losses.both_ways import both_ways
from jaxloss._losses.pairs import prepared, split_as
from jaxloss._losses.sigmoid import SIGMOID
from jaxloss._pipeline import arguments


@checks_keywords
def siglip_loss(
    image_embeddings: Input,
    text_embeddings: Input,
    *,
    scale: Input,
    bias: Input,
    where: Input | None = None,
    ids: Input | None = None,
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
        where: `[N]`. A masked pair is neither a row nor a column, and does not count in `N`.
        ids: `[N]` integers. The entries between two pairs with one id are dropped.
        axis_name: Inside `shard_map`, the mesh axis that the pairs are split over. The
            result is then the loss of the global batch, on every device.

    Returns:
        A scalar.

    Examples:
        >>> print(f"{jaxloss.siglip_loss(jnp.eye(4), jnp.eye(4), scale=10.0, bias=-5.0):.4f}")
        0.0269
    """
    call, pairs = prepared(
        image_embeddings,
        text_embeddings,
        scale,
        where,
        ids,
        axis_name,
        implementation,
        memory_limit,
    )
    bias = arguments.scalar("bias", arguments.as_array("bias", bias))
    return call.mean_over_pairs(SIGMOID, pairs, bias)


@checks_keywords
def clip_loss(
    image_embeddings: Input,
    text_embeddings: Input,
    *,
    scale: Input,
    where: Input | None = None,
    ids: Input | None = None,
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
        where: `[N]`. A masked pair is neither a row nor a column, and does not count in `N`.
        ids: `[N]` integers. The entries between two pairs with one id are dropped.
        axis_name: Inside `shard_map`, the mesh axis that the pairs are split over. The
            result is then the loss of the global batch, on every device.

    Returns:
        A scalar.

    Examples:
        >>> print(f"{jaxloss.clip_loss(jnp.eye(4), jnp.eye(4), scale=2.0):.4f}")
        0.3408
    """
    call, pairs = prepared(
        image_embeddings,
        text_embeddings,
        scale,
        where,
        ids,
        axis_name,
        implementation,
        memory_limit,
    )
    if pairs.images.shape[0] == 0:
        return jnp.array(jnp.nan, arguments.arithmetic_dtype([pairs.images, pairs.texts]))
    # The two directions' statistics must meet.
    return both_ways(call, pairs._replace(texts=split_as(pairs.images, pairs.texts)))
