"""Sigmoid losses that include the last layer, so that its logits never reach memory."""

import math
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax

from jaxloss import _mesh, _reduction
from jaxloss._inputs import arrays, values
from jaxloss._inputs.entry import entry
from jaxloss._linear.run import run
from jaxloss._positives import Positives
from jaxloss._types import AxisName, Implementation, Input


def linear_sigmoid_cross_entropy(
    features: Input,
    kernel: Input,
    labels: Positives,
    *,
    bias: Input | None = None,
    scale: Input | None = None,
    pos_weight: Input | None = None,
    reduction: Literal["sum", "mean", "batchmean"] = "mean",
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
            "For dense labels use sigmoid_binary_cross_entropy."
        )
    return _linear_sigmoid_cross_entropy(
        features=features,
        kernel=kernel,
        labels=labels,
        bias=bias,
        scale=scale,
        pos_weight=pos_weight,
        reduction=reduction,
        weights=weights,
        where=where,
        normalizer=normalizer,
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
    return _siglip_loss(
        images=image_embeddings,
        texts=text_embeddings,
        scale=scale,
        bias=bias,
        axis_name=axis_name,
        implementation=implementation,
    )


@entry
def _linear_sigmoid_cross_entropy(
    features: Any,
    kernel: Any,
    labels: Positives,
    reduction: str,
    weights: Any,
    where: Any,
    normalizer: Any,
    implementation: str | None,
    **layer: Any,
) -> tuple[Array, values.Findings]:
    values.require_choice("reduction", reduction, ("sum", "mean", "batchmean"))
    features, kernel = (
        arrays.predictions("features", features),
        arrays.predictions("kernel", kernel),
    )
    if kernel.ndim != 2 or features.shape[-1:] != kernel.shape[:1]:
        raise ValueError(
            "features must be [..., D] and kernel [D, C], as in Flax's Dense, "
            f"but they have shapes {features.shape} and {kernel.shape}."
        )
    examples = features.shape[:-1]
    weights = arrays.per_term(
        "weights", arrays.real("weights", 1 if weights is None else weights), examples
    )
    keep = None if where is None else arrays.per_term("where", arrays.mask(where), examples)
    indices, validity, findings = values.positives(
        labels, (*examples, kernel.shape[1]), None if keep is None else keep[..., None]
    )
    operands, dtype, found = _layer(features, kernel, weights, **layer)
    weights = weights.astype(dtype)
    operands["poison"] = validity.astype(dtype)
    if keep is not None:
        operands["features"] = jnp.where(keep[..., None], features, 0)
        indices, weights = jnp.where(keep[..., None], indices, -1), jnp.where(keep, weights, 0)

    factor = _reduction.scale(
        reduction,
        normalizer,
        batch=examples[0] if examples else 1,
        terms=examples,
        axes=tuple(range(-len(examples), 0)),
        keep=keep,
        dtype=dtype,
    )
    weights = weights if factor is None else weights * factor
    # One for each example, with the indices' sharding, or one for all.
    weights = (
        weights.reshape(())
        if weights.size == 1
        else weights + jnp.zeros_like(indices[..., 0], dtype)
    )
    loss = run(operands | {"positives": indices, "weights": weights}, dtype, implementation, ())
    if math.prod(examples) == 0 and factor is not None:
        loss *= factor.reshape(())  # No term carried it, and a mean over no terms is NaN.
    return loss, findings | found


@entry
def _siglip_loss(
    images: Any, texts: Any, scale: Any, bias: Any, axis_name: Any, implementation: str | None
) -> tuple[Array, values.Findings]:
    images = arrays.predictions("image_embeddings", images)
    texts = arrays.predictions("text_embeddings", texts)
    if images.ndim != 2 or images.shape != texts.shape:
        raise ValueError(
            "image_embeddings and text_embeddings must both be [N, D], one row for each pair, "
            f"but they have shapes {images.shape} and {texts.shape}."
        )
    scale, bias = arrays.scalar("scale", scale), arrays.scalar("bias", bias)
    operands, dtype, _ = _layer(images, texts.T, scale=scale, bias=bias)
    pairs, ring = len(images), _mesh.axis_names(axis_name)
    if pairs == 0:
        return jnp.array(jnp.nan, dtype), {}
    own_text = _mesh.first_column(ring, pairs) + jnp.arange(pairs, dtype=jnp.int32)
    share = 1 / (pairs * math.prod(map(lax.axis_size, ring)))
    operands |= {"positives": own_text[:, None], "weights": jnp.array(share, dtype)}
    return run(operands, dtype, implementation, ring), {}


def _layer(
    features: Array, kernel: Array, *others: Array, scale: Any, bias: Any, pos_weight: Any = None
) -> tuple[dict[str, Array], Any, values.Findings]:
    """The last layer's operands, the dtype of the arithmetic, and any invalid values."""
    classes = kernel.shape[1:]
    small = {} if scale is None else {"scale": arrays.scalar("scale", scale)}
    for name, value in (("bias", bias), ("pos_weight", pos_weight)):
        if value is not None:
            small[name] = jnp.broadcast_to(
                arrays.scalar_or_per_class(name, value, classes), classes
            )
    dtype = arrays.arithmetic_dtype([features, kernel, *others, *small.values()])
    small = {name: value.astype(dtype) for name, value in small.items()}
    findings: values.Findings = {}
    if pos_weight is not None:
        small["pos_weight"], findings = values.poisoned(
            "pos_weight", small["pos_weight"], values.NOT_NEGATIVE
        )
    return {"features": features, "kernel": kernel} | small, dtype, findings
