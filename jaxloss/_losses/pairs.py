"""A batch of images and texts, and how a formula runs on every image with every text."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._core import mesh
from jaxloss._core.formula import Formula, Operand, Role
from jaxloss._core.linear_logits import LinearLogits
from jaxloss._core.negatives import compact
from jaxloss._core.numerics import poison
from jaxloss._core.options import AxisName, Implementation, Input
from jaxloss._core.sparse_labels import Positives
from jaxloss._pipeline import arguments, validity
from jaxloss._pipeline.loss import compute

_DROPPED = -1e30  # As a logit it gives a negative no term and no slope.


class Pairs(NamedTuple):
    images: Array
    texts: Array
    scale: Array
    matches: Array  # Each pair's index in the global batch, and -1 for a masked pair.
    ids: Array | None  # From 0, and -1 likewise.


class Call(NamedTuple):
    shards: mesh.Shards
    implementation: Implementation
    memory_limit: int
    # JAX's settings. A rule may be traced after the user's `with` block has ended.
    matmul_precision: Any
    x64: bool

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        with jax.default_matmul_precision(self.matmul_precision), jax.enable_x64(self.x64):
            yield

    def sum_over_pairs(self, formula: Formula, pairs: Pairs, bias: Any, **more: Any) -> Array:
        """`formula` must be elementwise, with the matches as its labels."""
        if pairs.ids is not None:
            ids = pairs.ids.astype(jnp.float32)
            formula, more = (
                _among_others(formula),
                more | {"row_id": ids[:, None], "column_id": ids[None]},
            )
        return compute(
            formula,
            {"reduction": "sum"} | more,
            logits=LinearLogits(pairs.images, pairs.texts.T, scale=pairs.scale, bias=bias),
            labels=Positives(pairs.matches[:, None]),
            ring_name=self.shards or None,
            implementation=self.implementation,
            memory_limit=self.memory_limit,
        )

    def mean_over_pairs(self, formula: Formula, pairs: Pairs, bias: Any, **more: Any) -> Array:
        if pairs.ids is None:
            return self.sum_over_pairs(formula, pairs, bias, reduction="batchmean", **more)
        return self.sum_over_pairs(formula, pairs, bias, normalizer=self.unmasked(pairs), **more)

    def unmasked(self, pairs: Pairs) -> Array:
        """How many such pairs all devices have, and at least 1."""
        return jnp.maximum(lax.psum((pairs.matches >= 0).sum(dtype=jnp.int32), self.shards), 1)


def prepared(
    image_embeddings: Input,
    text_embeddings: Input,
    scale: Input,
    where: Input | None,
    ids: Input | None,
    axis_name: AxisName,
    implementation: Implementation,
    memory_limit: int,
) -> tuple[Call, Pairs]:
    given = {"image_embeddings": image_embeddings, "text_embeddings": text_embeddings}
    images, texts = (arguments.floats(k, arguments.as_array(k, v)) for k, v in given.items())
    if images.ndim != 2 or images.shape != texts.shape:
        raise ValueError(
            "image_embeddings and text_embeddings must both be [N, D], one row for each pair, "
            f"but they have shapes {images.shape} and {texts.shape}."
        )
    shards, count = mesh.as_shards(axis_name), images.shape[0]
    # Without `check_vma`, not even a device's own index is known to vary.
    first = mesh.first_index(count, shards)
    if not mesh.varying_axes(first) <= mesh.varying_axes(images) & mesh.varying_axes(texts):
        raise mesh.not_split_error(axis_name, "the embeddings", "the pairs")

    def per_pair(name: str, value: Any) -> Array:
        if np.shape(value) != (count,):
            raise ValueError(
                f"{name} must have one value for each pair, shape {(count,)}, but has shape "
                f"{np.shape(value)}."
            )
        return split_as(images, mesh.varying(arguments.real(name, value), mesh.varying_axes(first)))

    own, scale = first + jnp.arange(count, dtype=jnp.int32), arguments.as_array("scale", scale)
    numbers = (
        None if ids is None else compact(per_pair("ids", arguments.as_ids("ids", ids)), shards)
    )
    if where is not None:
        mask, valid = validity.checked_mask(per_pair("where", arguments.as_array("where", where)))
        own = jnp.where(mask, own, -1)
        numbers = own if numbers is None else jnp.where(mask, numbers, -1)
        texts = split_as(images, texts)
        images, texts = (jnp.where(mask[:, None], x, jnp.zeros_like(x)) for x in (images, texts))
        images *= poison(valid[:, None], images)
    precision, x64 = jax.config.jax_default_matmul_precision, jax.config.jax_enable_x64
    call = Call(shards, implementation, memory_limit, precision, x64)
    return call, Pairs(images, texts, arguments.floats("scale", scale), own, numbers)


def split_as(images: Array, array: Array) -> Array:
    split = jax.typeof(images).sharding
    spec = jax.P(*split.spec[: array.ndim])
    return (
        jax.sharding.reshard(array, split.update(spec=spec)) if split.mesh.explicit_axes else array
    )


@functools.cache
def _among_others(formula: Formula) -> Formula:
    """Without the masked pairs, and the other texts that have the image's id."""

    def dropping(function: Callable[..., Array]) -> Callable[..., Array]:
        def of(logits: Array, labels: Array, row_id: Array, column_id: Array, **more: Any) -> Array:
            counts = labels | ((column_id != row_id) & (column_id >= 0) & (row_id >= 0))
            return function(logits=jnp.where(counts, logits, _DROPPED), labels=labels, **more)

        return of

    ids = {"row_id": Operand(Role.TERM), "column_id": Operand(Role.CLASS)}
    forward, rule = dropping(formula.forward), dropping(formula.rule)
    return Formula(forward, rule, formula.term, {**formula.operands, **ids})
