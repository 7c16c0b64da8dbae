"""Each loss's terms as a careful Optax user writes them: on logits cast to float32.

Where Optax has no such loss, this is the plain `jax.numpy` formula.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array


def _wide(array: Array) -> Array:
    return array.astype(jnp.float32)


def _dense(indices: Array, classes: int) -> Array:
    empty = jnp.zeros((*indices.shape[:-1], classes), bool)
    return jnp.put_along_axis(empty, indices, True, axis=-1, inplace=False, mode="drop")


def sigmoid(x: Array, y: Array) -> Array:
    return optax.sigmoid_binary_cross_entropy(_wide(x), y)


def weighted_sigmoid(x: Array, y: Array, pos_weight: Array) -> Array:
    x, y = _wide(x), _wide(y)
    return -pos_weight * y * jax.nn.log_sigmoid(x) - (1 - y) * jax.nn.log_sigmoid(-x)


def log_d_trick(x: Array, y: Array) -> Array:
    return (1 - 2 * _wide(y)) * jax.nn.log_sigmoid(_wide(x))


def unjoined(x: Array, y: Array) -> Array:
    x, y = _wide(x), _wide(y)
    return (1 - y) * jax.nn.softplus(x) - y * x


def positives(x: Array, indices: Array) -> Array:
    return sigmoid(x, _dense(indices, x.shape[-1]))


def focal(x: Array, y: Array) -> Array:
    return optax.sigmoid_focal_loss(_wide(x), y, alpha=0.25)


def binary(p: Array, y: Array) -> Array:
    p, y = _wide(p), _wide(y)
    return (y - 1) * jnp.maximum(jnp.log1p(-p), -100) - y * jnp.maximum(jnp.log(p), -100)


def label(p: Array, indices: Array) -> Array:
    picked = jnp.take_along_axis(p, indices[..., None], -1)[..., 0]
    return -jnp.log(jnp.maximum(_wide(picked), 1e-20))


def categorical(p: Array, y: Array) -> Array:
    return -(_wide(y) * jnp.log(jnp.maximum(_wide(p), 1e-20))).sum(-1)


def kl(x: Array, targets: Array) -> Array:
    return optax.kl_divergence(_wide(x), _wide(targets))


def softmax(x: Array, y: Array) -> Array:
    return optax.softmax_cross_entropy(_wide(x), _wide(y))


def integer(x: Array, indices: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(_wide(x), indices)


def distillation(x: Array, teacher: Array) -> Array:
    logs = (jax.nn.log_softmax(_wide(logits) / 2) for logits in (x, teacher))
    return optax.losses.kl_divergence_with_log_targets(*logs)


def linear(features: Array, kernel: Array, indices: Array) -> Array:
    return positives(features @ kernel, indices).sum(-1)


def linear_by_scan(features: Array, kernel: Array, indices: Array, rows: int = 1024) -> Array:
    """What a skilled user writes to save memory: a few rows at a time, recomputed."""

    @jax.checkpoint
    def some_rows(part: tuple[Array, Array]) -> Array:
        return linear(part[0], kernel, part[1])

    rows = min(rows, len(features) // 2)
    parts = tuple(array.reshape(-1, rows, array.shape[1]) for array in (features, indices))
    return jax.lax.map(some_rows, parts).ravel()


def siglip(images: Array, texts: Array, scale: Any, bias: Any) -> Array:
    logits = scale * _wide(images @ texts.T) + bias
    return sigmoid(logits, jnp.eye(len(images), dtype=bool)).sum(-1)


def three_matmuls(features: Array, kernel: Array, *_: Array) -> tuple[Array, Array]:
    """The arithmetic of a last layer and its two gradients, with no loss between them."""
    kernel = kernel.T if kernel.shape == features.shape else kernel
    logits = features @ kernel
    return logits @ kernel.T, features.T @ logits
