"""A formula as the epilogue of the matmul `features @ kernel`.

A tile of products gives its part of each example's sums, and the *stored* values: the gradient
of the products, up to one factor for each example. For an elementwise formula that is its
rule. For a `OneLabel` formula it is `others`, taken from a shift that is known beforehand.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._backends.chunked import entropy
from jaxloss._core.backend import Target
from jaxloss._core.formula import Row, Tile, logits_of
from jaxloss._core.job import LOSS, Job, Operands, Wanted, layer_parts, weighed
from jaxloss._core.linear_logits import finish


@dataclasses.dataclass(frozen=True)
class Epilogue:
    job: Job
    # The classes, and the same when padded to whole tiles.
    classes: int
    width: int
    # The names of its inputs, which are vectors.
    per_class: tuple[str, ...]
    per_example: tuple[str, ...]
    scalars: tuple[str, ...]
    # Whether the stored values are summed too, for the gradient of a bias.
    sums_stored: bool
    # Whether all unmasked, valid examples have the same factor.
    has_one_factor: bool

    @property
    def names(self) -> tuple[str, ...]:
        return *self.per_class, *self.per_example, *self.scalars

    def sum_names(self) -> list[str]:
        """Despite the word, `"peak"` is a maximum, and `"prediction"` where that first lies."""
        one = jnp.ones((1, 1), self.job.dtype)
        tile = {name: one > 0 if name == "class_mask" else one for name in self.names}
        names = list(jax.eval_shape(lambda: self.apply(one, tile, one > 0))[1])
        if "prediction" in self.job.statistics and "peak" in names:
            names.append("prediction")
        return names + list(entropy.SWEPT) * self._has_entropy

    def sum_types(self, *shape: int) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct(shape, jnp.int32 if name == "prediction" else self.job.dtype)
            for name in self.sum_names()
        }

    @property
    def options(self) -> tuple[str, ...]:
        """The inputs that a row formula takes by name. Under `vmap` each example has its own."""
        return tuple(k for k in (*self.per_example, *self.scalars) if not self.job.in_tile(k))

    @property
    def _has_entropy(self) -> bool:
        return "entropy" in self.job.statistics

    def apply(
        self, products: Array, tile: Operands, hits: Array, tanh: Callable = jnp.tanh
    ) -> tuple[Array, Operands]:
        """The stored values and the summands. `hits` marks the labels."""
        logits = finish(products, **layer_parts(tile), tanh=tanh)
        tile = tile | {"logits": logits, "labels": hits}
        if self.job.by_row:
            row = _TileRow(self.job, tile, self.classes)
            _, saved = self.job.row_forward(row, {k: tile[k] for k in ("labels", *self.options)})
            stored = saved.others(tile)
            summands = {k: v for k, v in row.summands.items() if k not in entropy.ASKED}
            summands["peak"] = logits_of(tile)
        else:
            stored = self.job.element_gradient(tile | {"cotangent": jnp.ones((), self.job.dtype)})
            summands = {LOSS: weighed(self.job.element_terms(tile), tile)}
        stored *= cap_slope(logits, tile.get("logits.softcap"))
        if "at_label" in tile:
            stored = jnp.where(hits, tile["at_label"], stored)
        if "factor" in tile:
            stored *= tile["factor"]
        return stored, summands | ({"stored": stored} if self.sums_stored else {})


class Matmuls(Protocol):
    """Who multiplies. Among its `inputs` are `"features"`, `"matrix"` and the labels' `"indices"`.

    Only the first `inputs["live"]` examples count. It may leave the others' results unwritten.
    """

    depth_unit: int
    # Whether a block without live examples costs next to nothing.
    skips_examples: bool

    def unit(self, depth: int) -> int:
        """What examples are padded to."""

    def class_unit(self, depth: int, classes: int, wanted: Wanted) -> int:
        """What classes are padded to. The bias's gradient is that of a kernel of depth 1."""
        return self.unit(1 if "logits.bias" in wanted else depth)

    def stored_bytes(self, has_gradient: bool) -> float:
        """What a block allocates for each logit."""

    def matrix(self, kernel: Array, depth: int, width: int) -> Array:
        """The kernel as it wants it, padded as far towards `[depth, width]` as is needed."""

    def columns(self, matrix: Array, classes: Array) -> Array:
        """The kernel's column for each of `classes`, as rows. Here `matrix` is `kernel.T`."""
        return matrix.at[classes].get(mode="clip", wrap_negative_indices=False)

    def types(self, epilogue: Epilogue, inputs: Operands, wanted: set[str]) -> dict[str, Any]:
        """Of what `sweep` gives: parts of each sum, and `"saved"` if `gradients` needs it."""

    def sweep(self, epilogue: Epilogue, inputs: Operands, outputs: dict[str, Any]) -> Operands:
        """`outputs` holds the types, or the arrays of an earlier sweep to overwrite."""

    def gradients(
        self, epilogue: Epilogue, inputs: Operands, arrays: Operands, wanted: dict[str, Any]
    ) -> Operands:
        """Features get `G @ kernel.T`, the kernel `scale * features.T @ G`, the bias `G`'s sum.

        `G` is the stored values, with `"at_label"` at each label, times `"factor"`. `wanted`
        holds a dtype for each result, or for the kernel perhaps an array to add to.
        """


class StoringMatmuls(Matmuls):
    """`Matmuls` whose `"saved"` are the stored values themselves."""

    target: Target

    def to_overwrite(self, outputs: dict[str, Any]) -> Operands:
        """A sweep's `outputs`, with a blank array for each type."""
        return {
            k: v if isinstance(v, Array) else self.target.blank(jnp.zeros(v.shape, v.dtype))
            for k, v in outputs.items()
        }

    def times_matrix(self, stored: Array, inputs: Operands) -> Array:
        raise NotImplementedError

    def over_examples(self, left: Array, stored: Array, inputs: Operands, result: Any) -> Array:
        """`left.T @ stored`, in the dtype `result` or added to the array `result`."""
        raise NotImplementedError

    def gradients(
        self, epilogue: Epilogue, inputs: Operands, arrays: Operands, wanted: dict[str, Any]
    ) -> Operands:
        factor, stored, found = inputs["factor"][:, None], arrays["saved"], {}
        if "at_label" in inputs:
            at = stored.at[jnp.arange(len(stored)), inputs["indices"][:, 0]]
            value = inputs["at_label"].astype(stored.dtype)
            stored = at.set(value, mode="drop", unique_indices=True, wrap_negative_indices=False)
        if "features" in wanted:
            found["features"] = factor * self.times_matrix(stored, inputs)
        if "kernel" in wanted:
            scaled = factor * inputs["logits.scale"][0] if "logits.scale" in inputs else factor
            left = (scaled * inputs["features"].astype(factor.dtype)).astype(stored.dtype)
            found["kernel"] = self.over_examples(left, stored, inputs, wanted["kernel"])
        if "bias" in wanted:
            # Two columns of bfloat16 hold the factor nearly as well as one of float32.
            high = jax.lax.reduce_precision(factor, jnp.finfo(factor.dtype).nexp, 7)
            left = jnp.hstack([high, factor - high]).astype(stored.dtype)
            found["bias"] = self.over_examples(left, stored, inputs, np.dtype(factor.dtype)).sum(0)
        return found


class _TileRow(Row):
    """Notes the summands of one tile. What a formula makes of their sums here is never read."""

    def __init__(self, job: Job, tile: Tile, size: int):
        self._tile = tile
        self.summands: Operands = {}
        self.names, self.size = frozenset(filter(job.in_tile, tile)), size

    def centred(self, *names: str) -> tuple[list[Array], list[Callable[[Tile], Array]]]:
        return [self._tile["shift"]], [lambda tile: logits_of(tile) - tile["shift"]]

    def max(self, of: Callable[[Tile], Operands]) -> Operands:
        return of(self._tile)

    def sum(self, of: Callable[[Tile], Operands]) -> Operands:
        self.summands |= of(self._tile)
        return self.summands

    def at(self, index: Array) -> Tile:
        return self._tile

    def replaced(self, tile: Tile, values: Array, index: Array, by: Array | float) -> Array:
        return jnp.where(tile["labels"], by, values)

    def argmax(self, peak: Array) -> Array:
        return peak


def cap_slope(logits: Array, softcap: Array | None) -> Array | float:
    if softcap is None:
        return 1.0
    saturation = logits * (1 / softcap)
    return 1.0 - saturation * saturation
