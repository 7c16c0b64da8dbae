"""Label smoothing's term `-gamma w` of dz. It has rank 1, so it needs no pass over the logits."""

import jax.numpy as jnp
from jax import Array

from jaxloss._backends.head.layer import BlockedLayer, Totals
from jaxloss._backends.head.types import Block, Gradients
from jaxloss._core import mesh
from jaxloss._core.numerics import at_least, times
from jaxloss._core.softmax import Uniform, required


class Smoothing:
    def __init__(self, layer: BlockedLayer, mask: Array, class_weights: Array):
        """`class_weights` is 0 where the class `mask` is False."""
        dtype, shards = layer.job.dtype, layer.job.class_shards
        self._class_weights = class_weights[:, : layer.plan.gradient_width]
        self._held = layer.held
        self._share = 1.0 / at_least(mesh.sum_over(mask.sum(dtype=dtype), shards), 1.0)
        self._mean_weight = self._share * mesh.sum_over(class_weights.sum(), shards)
        # An infinite weight shows in alpha, unless gamma is 0.
        weights = jnp.where(jnp.isinf(class_weights), 0.0, class_weights)[:, : layer.classes]
        column = (layer.kernel.astype(dtype) * weights).sum(1)
        self._weighted_column = jnp.pad(column, (0, layer.plan.depth - len(column)))[None]

    def summary(self, gap: Array) -> Uniform:
        return Uniform(self._share * gap, self._mean_weight, self._share)

    def of_block(
        self, totals: Totals, gradients: Gradients, block: Block, gamma: Array
    ) -> tuple[Totals, Gradients]:
        """Corrects the features' gradient, and adds up what `corrected` needs for the others."""
        scaled = gamma if block.vectors.scale is None else gamma * block.vectors.scale
        left = jnp.hstack([scaled * block.features.astype(gamma.dtype), gamma])
        totals = totals._replace(uniform=required(totals.uniform) + left.sum(0, keepdims=True))
        if gradients.features is None:
            return totals, gradients
        features = gradients.features - gamma * self._weighted_column
        return totals, gradients._replace(features=features)

    def corrected(self, totals: Totals) -> Totals:
        correction = times(required(totals.uniform).T, self._class_weights)
        return totals._replace(
            kernel=None if totals.kernel is None else totals.kernel - self._held(correction[:-1]),
            bias=None if totals.bias is None else totals.bias - correction[-1:],
        )
