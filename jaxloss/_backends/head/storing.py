"""What the engines share that store a block: its gradients are two plain matmuls."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxloss._backends.head.types import Block, Epilogue, Factored, Gradients, Stored, Swept
from jaxloss._core.numerics import times
from jaxloss._core.softmax import LogitGrad, required


class Storing:
    def times_matrix(self, values: Array, block: Block) -> Array:
        """`values @ kernel.T`, in full precision."""
        raise NotImplementedError

    def over_examples(self, left: Array, values: Array, block: Block, result: Any) -> Array:
        """`left.T @ values`, in the dtype `result` or added to the array `result`."""
        raise NotImplementedError

    def overwritten(
        self, of: Callable[..., Array], blocks: Any, of_rows: Any, of_classes: Any, live: Array
    ) -> Array:
        """The elementwise `of(blocks, of_rows, of_classes)`, in the place of the first block."""
        raise NotImplementedError

    def gradients(
        self,
        epilogue: Epilogue,
        block: Block,
        stored: Stored | None,
        dz: Factored,
        asked: Gradients,
    ) -> Gradients:
        values, factor = required(stored).values, dz.factor
        if dz.applied is not None:
            values = self.overwritten(_applied, stored, dz.applied, dz.class_weights, block.live)
        if dz.indices is not None and dz.entries is not None:
            at = values.at[jnp.arange(len(values))[:, None], dz.indices]
            entries = dz.entries.astype(values.dtype)
            values = at.set(entries, mode="drop", unique_indices=True, wrap_negative_indices=False)
        features = kernel = bias = None
        if asked.features is not None:
            features = factor * self.times_matrix(values, block)
            # The engine's copy of the kernel must be done with, so that its gradient can lie there.
            features, values = jax.lax.optimization_barrier((features, values))
        if asked.kernel is not None:
            scaled = factor if block.vectors.scale is None else factor * block.vectors.scale
            left = (scaled * block.features.astype(factor.dtype)).astype(values.dtype)
            kernel = self.over_examples(left, values, block, asked.kernel)
        if asked.bias is not None:
            # Two columns of bfloat16 hold the factor nearly as well as one of float32.
            high = jax.lax.reduce_precision(factor, jnp.finfo(factor.dtype).nexp, 7)
            left = jnp.hstack([high, factor - high]).astype(values.dtype)
            bias = self.over_examples(left, values, block, asked.bias).sum(0, keepdims=True)
        return Gradients(features, kernel, bias)


def _applied(stored: Stored, dz: LogitGrad, class_weights: Array | None) -> Array:
    found = dz.along(stored.values, jnp.log(stored.values))
    if stored.cap_slopes is None:
        return found
    found -= 0.0 if dz.gamma is None else times(dz.gamma, required(class_weights))
    return found * stored.cap_slopes


def swept_types(
    epilogue: Epilogue, asked: Gradients, parts: int, shape: tuple[int, int], dtype: Any
) -> Swept:
    """Of a sweep over a block of `shape`, which it stores in `dtype`."""
    sums = jax.tree.map(lambda kind: ShapeDtypeStruct((parts, shape[0]), kind), epilogue.sums)
    values = ShapeDtypeStruct(shape, dtype)
    stored = Stored(values, values if epilogue.stores_cap_slopes else None)
    return Swept(sums, stored if jax.tree.leaves(asked) else None)
