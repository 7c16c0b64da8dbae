"""What the engines share that store a block: its gradients are two plain matmuls."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxloss._backends.head.float16 import Scaled
from jaxloss._backends.head.plan import Plan
from jaxloss._backends.head.types import Block, Engine, Epilogue, Factored, Gradients, Stored, Swept
from jaxloss._core.numerics import log, times
from jaxloss._core.softmax import LogitGrad, required


class Matmuls(Protocol):
    def times_matrix(self, values: Array, block: Block, /) -> Array:
        """`values @ kernel.T`, in full precision."""

    def over_examples(self, left: Array, values: Array, block: Block, result: Any, /) -> Array:
        """`left.T @ values`, in the dtype `result` or added to the array `result`."""


class Storing(Engine):
    """An `Engine` that has `Matmuls`."""

    plan: Plan
    dtype: np.dtype  # Of what it stores. In float16, each of the `Stored` is `Scaled`.

    def of_depth(self, depth: int) -> Matmuls:
        """For an adapter, if it takes one."""
        raise NotImplementedError

    def times_matrix(self, values: Array, block: Block) -> Array:
        raise NotImplementedError

    def over_examples(
        self, left: Array, values: Array, block: Block, result: Any, units: Array | None = None
    ) -> Array:
        """`left` may have `units` for its columns."""
        raise NotImplementedError

    def overwritten(
        self, of: Callable[..., Array], blocks: Any, of_rows: Any, of_classes: Any, live: Array
    ) -> Array:
        """The elementwise `of(blocks, of_rows, of_classes)`, in the place of the first block.

        `of_rows` has `[R, 1]`, or a column for each unit that a sweep stores in a row.
        """
        raise NotImplementedError

    def gradients(
        self,
        epilogue: Epilogue,
        block: Block,
        stored: Stored | None,
        dz: Factored,
        asked: Gradients,
    ) -> Gradients:
        values = required(stored).values
        if dz.applied is not None:
            values = self.overwritten(applied, stored, dz.applied, dz.class_weights, block.live)
        if dz.entries is not None:
            values = with_entries(values, required(dz.indices), dz.entries)
        found = gradients_from(self, values, dz.factor, block, asked)
        if block.adapter is None:
            return found
        shallow = block._replace(**block.adapter._asdict())
        engine = self.of_depth(shallow.features.shape[1])
        return found._replace(
            adapter=gradients_from(engine, values, dz.factor, shallow, asked.adapter)
        )


def applied(stored: Stored, dz: LogitGrad | None, class_weights: Array | None) -> Array:
    if dz is None:
        return stored.values
    found = dz.along(stored.values, log(stored.values))
    if stored.cap_slopes is None:
        return found
    found -= 0.0 if dz.gamma is None else times(dz.gamma, required(class_weights))
    return found * stored.cap_slopes


def with_entries(values: Array, indices: Array, entries: Array) -> Array:
    at, entries = values.at[jnp.arange(len(values))[:, None], indices], entries.astype(values.dtype)
    return at.set(entries, mode="drop", unique_indices=True, wrap_negative_indices=False)


def gradients_from(
    matmuls: Matmuls, values: Array, factor: Array, block: Block, asked: Gradients
) -> Gradients:
    """The logits' gradient is `factor * values`."""
    features = kernel = bias = None
    if asked.features is not None:
        features = factor * matmuls.times_matrix(values, block)
        # The engine's copy of the kernel must be done with, so that its gradient can lie there.
        features, values = jax.lax.optimization_barrier((features, values))
    if asked.kernel is not None:
        scaled = factor if block.vectors.scale is None else factor * block.vectors.scale
        left = scaled * block.features.astype(factor.dtype)
        kernel = matmuls.over_examples(left, values, block, asked.kernel)
    if asked.bias is not None:
        # Two columns of bfloat16 hold the factor nearly as well as one of float32.
        left = jnp.hstack(in_two_parts(factor))
        bias = matmuls.over_examples(left, values, block, asked.bias).sum(0, keepdims=True)
    return Gradients(features, kernel, bias)


def in_two_parts(array: Array) -> tuple[Array, Array]:
    """What bfloat16 holds of `array`, and the rest."""
    high = jax.lax.reduce_precision(array, jnp.finfo(array.dtype).nexp, 7)
    return high, array - high


def swept_types(
    epilogue: Epilogue, asked: Gradients, parts: int, units: int, shape: tuple[int, int], dtype: Any
) -> Swept:
    """Of a sweep that stores a block of `shape` in `dtype`. A row has `parts` sums, and `units`."""
    sums = jax.tree.map(lambda kind: ShapeDtypeStruct((parts, shape[0]), kind), epilogue.sums)
    values: Any = ShapeDtypeStruct(shape, dtype)
    if dtype == jnp.float16:
        values = Scaled(values, ShapeDtypeStruct((units, shape[0]), jnp.float32))
    stored = Stored(values, values if epilogue.stores_cap_slopes else None)
    return Swept(sums, stored if jax.tree.leaves(asked) else None)
