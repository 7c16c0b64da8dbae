"""A shallow second layer, such as LoRA's, as a few more steps of the first one's matmul.

The two share an accumulator, so the ratio of their scales moves into the adapter's factors.
Each factor is then split into two bfloat16 parts, and three of the four products keep 16 bits.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._backends.head.plan import TILE, Plan
from jaxloss._backends.head.storing import in_two_parts
from jaxloss._backends.head.types import Block, Factors, Gradients, is_per_class
from jaxloss._core.numerics import padded, round_up
from jaxloss._core.operands import Operands, Part, addend_name

FEATURES, KERNEL, SCALE = (
    part.of(addend_name("logits", 1)) for part in (Part.FEATURES, Part.KERNEL, Part.SCALE)
)


class Adapter:
    def __init__(self, plan: Plan, kernel: Array, first_scale: Array | None):
        self._shape, (self._rank, classes) = kernel.shape, kernel.shape[-2:]
        self.depth, kernel = round_up(3 * self._rank, TILE), kernel.astype(jnp.float32)
        if is_per_class(first_scale):
            kernel /= _not_zero(first_scale.astype(jnp.float32))[None]
        high, low = in_two_parts(kernel.reshape(self._rank, classes))
        terms = jnp.vstack([high, high, low]).astype(jnp.bfloat16)
        matrix = padded(terms, self.depth, plan.gradient_width)
        self._matrix = matrix.T if plan.is_transposed else matrix

    def added_to(self, block: Block, features: Array, small: Operands) -> Block:
        scale = jax.tree.map(_not_zero, block.vectors.scale)
        ratio = small.get(SCALE, 1.0) / (1.0 if scale is None or is_per_class(scale) else scale)
        high, low = in_two_parts(ratio * features.astype(jnp.float32))
        terms = jnp.hstack([high, low, high]).astype(jnp.bfloat16)
        factors = Factors(padded(terms, len(terms), self.depth), self._matrix)
        return block._replace(adapter=factors, vectors=block.vectors._replace(scale=scale))

    def of_rows(self, features: Array, small: Operands, gradients: Gradients) -> Operands:
        """The gradients of its features and of its scale."""
        high, _, low = jnp.split(gradients.features[:, : 3 * self._rank], 3, 1)
        of_scale = ((high + low) * features.astype(jnp.float32)).sum(1, keepdims=True)
        return {FEATURES: small.get(SCALE, 1.0) * (high + low), SCALE: of_scale}

    def of_kernel(self, total: Array) -> Array:
        high, low, _ = jnp.split(total[: 3 * self._rank, : self._shape[-1]], 3)
        return (high + low).reshape(self._shape)


def _not_zero(scale: Array) -> Array:
    return jnp.where(scale == 0, 2.0**-60, scale)
