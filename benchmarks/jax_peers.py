"""Each loss's terms as a careful Optax user writes them: on logits cast to float32.

Where Optax has no such loss, this is the plain `jax.numpy` formula.
"""

from functools import partial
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


def softmax_kl(x: Array, teacher: Array, temperature: float = 1.0) -> Array:
    logs = (jax.nn.log_softmax(_wide(logits) / temperature) for logits in (x, teacher))
    return optax.losses.kl_divergence_with_log_targets(*logs)


distillation = partial(softmax_kl, temperature=2.0)


def softmax_js(x: Array, teacher: Array) -> Array:
    logs = [jax.nn.log_softmax(_wide(logits)) for logits in (x, teacher)]
    log_m = jnp.logaddexp(*logs) - jnp.log(2.0)
    return sum((jnp.exp(log_x) * (log_x - log_m)).sum(-1) for log_x in logs) / 2


def softmax_focal(x: Array, indices: Array) -> Array:
    surprise = integer(x, indices)
    return (1 - jnp.exp(-surprise)) ** 2 * surprise


def asymmetric(x: Array, y: Array) -> Array:
    x, y = _wide(x), _wide(y)
    m = jnp.maximum(jax.nn.sigmoid(x) - 0.05, 0)
    return -y * jax.nn.log_sigmoid(x) - (1 - y) * m**4 * jnp.log1p(-m)


def sparse(x: Array, indices: Array, values: Array) -> Array:
    listed = _wide(jnp.take_along_axis(x, indices, -1))
    return (values * (jax.nn.logsumexp(_wide(x), -1, keepdims=True) - listed)).sum(-1)


def head(features: Array, kernel: Array, labels: Array) -> Array:
    return integer(features @ kernel, jnp.maximum(labels, 0)).mean(where=labels >= 0)


def tokamax_head(features: Array, kernel: Array, labels: Array) -> Array:
    import tokamax

    options = {"reduction": "mean", "implementation": "chunked_xla"}
    return tokamax.linear_softmax_cross_entropy_loss(features, labels, kernel, **options)


def clip(images: Array, texts: Array, scale: Any) -> Array:
    logits, own = scale * _wide(images @ texts.T), jnp.arange(len(images))
    return (integer(logits, own).mean() + integer(logits.T, own).mean()) / 2


def linear(features: Array, kernel: Array, indices: Array) -> Array:
    return positives(features @ kernel, indices).sum(-1)


def siglip(images: Array, texts: Array, scale: Any, bias: Any) -> Array:
    logits = scale * _wide(images @ texts.T) + bias
    return sigmoid(logits, jnp.eye(len(images), dtype=bool)).sum(-1)


def three_matmuls(features: Array, kernel: Array, *_: Array) -> tuple[Array, Array]:
    """The arithmetic of a last layer and its two gradients, with no loss between them."""
    kernel = kernel.T if kernel.shape == features.shape else kernel
    # With a number of classes that is not round, cuBLAS would be several times slower.
    kernel = kernel[:, : kernel.shape[1] // 8 * 8]
    logits = jax.lax.optimization_barrier(features @ kernel)
    return logits @ kernel.T, features.T @ logits
