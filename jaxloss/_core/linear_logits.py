"""Logits given as the layer that makes them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxloss._core.records import record


@record
@dataclasses.dataclass(frozen=True)
class LinearLogits:
    """A model's last layer, in place of its logits, which are then never built whole.

    It stands for `z = scale * (features @ kernel) + bias`, then `softcap * tanh(z / softcap)`.
    Every loss on logits takes it, and gives what it would give on the float32 logits. The
    classes are the last axis, and an elementwise loss must reduce over them. A pytree.

    Attributes:
        features: `[..., D]`.
        kernel: `[D, C]`, as in Flax's `Dense`. A tied head passes `embedding.T`.
        bias: A scalar or `[C]`.
        scale: A scalar.
        softcap: A scalar above 0. Infinity caps nothing.

    Examples:
        >>> logits = jaxloss.LinearLogits(jnp.ones((2, 8)), jnp.zeros((8, 1000)))
        >>> loss = jaxloss.softmax_cross_entropy_with_integer_labels(
        ...     logits, [3, -100], ignore_index=-100, reduction="mean"
        ... )
        >>> print(f"{loss:.4f}")
        6.9078
    """

    features: Any
    kernel: Any
    _: dataclasses.KW_ONLY
    bias: Any = None
    scale: Any = None
    softcap: Any = None


def finish(
    products: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    softcap: Array | None = None,
    tanh: Callable[[Array], Array] = jnp.tanh,
) -> Array:
    """The logits, from `features @ kernel`."""
    logits = products if scale is None else scale * products
    logits = logits if bias is None else logits + bias
    return logits if softcap is None else softcap * tanh(logits * (1 / softcap))
