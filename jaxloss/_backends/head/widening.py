"""Runs a frozen, quantised kernel on an engine, widened to bfloat16 a piece of classes at a time.

The sweep takes the exact values, and applies a scale for each class afterwards. The features'
gradient takes them times that scale, rounded.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.head.plan import Plan
from jaxloss._backends.head.types import (
    Block,
    Engine,
    Epilogue,
    Factored,
    Factors,
    Gradients,
    Stored,
    Sums,
    Swept,
    is_per_class,
)
from jaxloss._core.numerics import padded


@dataclasses.dataclass
class Widening(Engine):
    """Each of its `Stored` is a list, with an array for each piece."""

    plan: Plan
    engine_for: Callable[[Plan], Engine]

    def matrix(self, kernel: Array) -> Array:
        return kernel.T if self.plan.is_transposed else kernel

    def sweep(
        self, epilogue: Epilogue, block: Block, asked: Gradients, into: Swept | None = None
    ) -> Swept:
        def every_piece(into: Swept | None) -> Swept:
            found: list[Swept] = []
            for place, start in enumerate(self._starts):
                piece, found = self._piece(block, start, found)
                own = into and Swept(self._sums_at(place, into.sums), _at(place, into.stored))
                sums, stored = self._engine.sweep(epilogue, piece, asked, own)
                if sums.prediction is not None:
                    sums = sums._replace(prediction=sums.prediction + start)
                found.append(Swept(sums, stored))
            sums = jax.tree.map(lambda *parts: jnp.vstack(parts), *(each.sums for each in found))
            return Swept(sums, jax.tree.map(lambda *all_: [*all_], *(e.stored for e in found)))

        if into is None:
            return every_piece(None)
        # Unlike a branch, a loop leaves the block where it is.
        return lax.fori_loop(0, jnp.sign(block.live[0]), lambda _, into: every_piece(into), into)

    def gradients(
        self,
        epilogue: Epilogue,
        block: Block,
        stored: Stored | None,
        dz: Factored,
        asked: Gradients,
    ) -> Gradients:
        found: list[Gradients] = []
        for place, start in enumerate(self._starts):
            piece, (found, dz) = self._piece(block, start, (found, dz), with_scale=True)
            inside = None if dz.indices is None else self._inside(dz.indices, start)
            part = dz._replace(indices=inside, class_weights=self._cut(start, dz.class_weights))
            found.append(self._engine.gradients(epilogue, piece, _at(place, stored), part, asked))
        return self._joined(asked, found)

    @property
    def _starts(self) -> range:
        return range(0, self.plan.width, self.plan.piece)

    @property
    def _engine(self) -> Engine:
        size = self.plan.piece
        return self.engine_for(self.plan._replace(classes=size, width=size, gradient_width=size))

    def _piece[T](
        self, block: Block, start: int, after: T, with_scale: bool = False
    ) -> tuple[Block, T]:
        """The barrier keeps XLA from widening it before `after` is done, or only once."""
        matrix, after = lax.optimization_barrier((block.matrix, after))
        mask, vectors = jax.tree.map(partial(self._cut, start), (block.class_mask, block.vectors))
        scale: Any = 1.0
        if with_scale and is_per_class(vectors.scale):
            scale, vectors = vectors.scale, vectors._replace(scale=None)

        def widened(features: Array, matrix: Array) -> Factors:
            kernel = scale * self._cut(start, self.matrix(matrix).astype(jnp.float32))
            kernel = padded(kernel.astype(jnp.bfloat16), features.shape[1], self.plan.piece)
            return Factors(features, self.matrix(kernel))

        first, adapter = widened(block.features, matrix), block.adapter and widened(*block.adapter)
        indices = self._inside(block.indices, start)
        return Block(*first, indices, block.live, mask, vectors, adapter), after

    def _sums_at(self, place: int, sums: Sums) -> Sums:
        return jax.tree.map(lambda parts: jnp.split(parts, len(self._starts))[place], sums)

    def _cut(self, start: int, array: Any) -> Any:
        if array is None or array.shape[1] == 1:
            return array
        return padded(array[:, start : start + self.plan.piece], len(array), self.plan.piece)

    def _inside(self, indices: Array, start: int) -> Array:
        is_inside = (indices >= start) & (indices < start + self.plan.piece)
        return jnp.where(is_inside, indices - start, -1)

    def _joined(self, asked: Gradients, found: list[Any]) -> Gradients:
        def by_class(parts: list[Array]) -> Array:
            return jnp.hstack(parts)[:, : self.plan.gradient_width]

        features = None if asked.features is None else sum(each.features for each in found)
        kernel = None if asked.kernel is None else by_class([each.kernel for each in found])
        bias = None if asked.bias is None else by_class([each.bias for each in found])
        adapter = asked.adapter and self._joined(asked.adapter, [each.adapter for each in found])
        return Gradients(features, kernel, bias, adapter)


def _at(place: int, stored: Stored | None) -> Stored | None:
    return stored and Stored(*(each and each[place] for each in stored))
