"""CLIP's two softmaxes, over the rows and the columns of one matrix, in four matmuls.

One sweep sums `exp(z - shift)` along both axes, with the matches left out. Once both normalisers
are known, the two directions share their gradient's three matmuls.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._core import mesh
from jaxloss._core.formula import Formula, Operand, Role, Term
from jaxloss._core.linear_logits import LinearLogits
from jaxloss._core.options import Implementation
from jaxloss._core.sparse_labels import Positives
from jaxloss._losses.one_label import softmax_cross_entropy_with_integer_labels
from jaxloss._pipeline import arguments
from jaxloss._pipeline.loss import compute

_HEADROOM = 20.0  # The shift lies this far below the mean match, as the other logits do.
_LEAST_SUM = 2.0**-90  # A smaller one may have lost terms to underflow.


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

    def over_pairs(self, formula: Formula, pairs: "Pairs", bias: Any = None, **more: Any) -> Array:
        logits = LinearLogits(pairs.images, pairs.texts.T, scale=pairs.scale, bias=bias)
        options = {"implementation": self.implementation, "memory_limit": self.memory_limit}
        labels = Positives(pairs.own[:, None])
        return compute(
            formula, options, logits=logits, labels=labels, ring_name=self.shards, **more
        )


class Pairs(NamedTuple):
    own: Array  # Each pair's index in the global batch.
    images: Array
    texts: Array
    scale: Array


class _Softmaxes(NamedTuple):
    """Of each image, or of each text."""

    log_prob: Array
    logsumexp: Array


@partial(jax.jit, static_argnums=0)
def both_ways(call: Call, pairs: Pairs) -> Array:
    return _both_ways(call, pairs)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _both_ways(call: Call, pairs: Pairs) -> Array:
    loss, summed_misses = _at(call, pairs)
    return loss(summed_misses(*pairs[1:]))


@_both_ways.defjvp
def _(call: Call, primals: tuple[Pairs], tangents: tuple[Pairs]) -> tuple[Array, Array]:
    with call.settings():
        loss, summed_misses = _at(call, primals[0])
        misses, change = jax.jvp(summed_misses, primals[0][1:], tangents[0][1:])
        return loss(misses), change


def _at(call: Call, pairs: Pairs) -> tuple[Callable[[Array], Array], Callable[..., Array]]:
    """The loss as a function of the mean of 1 - p; and that mean, with the loss's gradient.

    The tensor cores round the terms of a column's sum. The second sweep adds up the same terms
    unrounded, which corrects the logarithms to first order.
    """
    rows, columns = _normalisers(call, pairs)
    at_match = jnp.expm1(rows.log_prob) + jnp.expm1(columns.log_prob)

    def halved_mean(terms: Array) -> Array:
        return lax.pmean(terms.mean() / 2, call.shards)

    def loss(misses: Array) -> Array:
        correction = jnp.nan_to_num(misses + halved_mean(at_match), posinf=0.0)
        return lax.stop_gradient(correction) - halved_mean(rows.log_prob + columns.log_prob)

    def summed_misses(*moving: Array) -> Array:
        known = {"of_row": rows.logsumexp[:, None], "of_column": columns.logsumexp[None]}
        known |= {"at_match": at_match[:, None]}
        moved = Pairs(pairs.own, *moving)
        return call.over_pairs(_MISSES, moved, reduction="batchmean", weights=0.5, **known)

    return loss, summed_misses


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _normalisers(call: Call, pairs: Pairs) -> list[_Softmaxes]:
    """From one sweep, unless one shift cannot serve every row and column."""
    dtype = arguments.arithmetic_dtype(pairs[1:])
    scale = arguments.scalar("scale", pairs.scale).astype(dtype)
    matches = scale * (pairs.images.astype(dtype) * pairs.texts.astype(dtype)).sum(1)
    shift = lax.pmean(matches.mean(), call.shards) - _HEADROOM

    def total(weights: Array, bias: Array, unit: Array) -> Array:
        others = call.over_pairs(_OTHERS, pairs, bias, reduction="sum", weights=weights[:, None])
        return others + lax.psum(unit.sum(), call.shards)

    # The slopes in each row's weight and in each column's bias are the two sums. Without
    # `check_vma`, as in `pmap`, every slope comes times the number of devices.
    ones = jnp.ones_like(matches)
    *sums, devices = jax.grad(total, (0, 1, 2))(ones, -shift * ones, ones)
    sums = [slopes / devices for slopes in sums]
    is_lost = _anywhere(~((jnp.minimum(*sums) > _LEAST_SUM) & (jnp.maximum(*sums) < jnp.inf)))

    def from_sums() -> list[_Softmaxes]:
        log_probs = (jax.nn.log_sigmoid((matches - shift) - jnp.log(others)) for others in sums)
        return [_Softmaxes(log_prob, matches - log_prob) for log_prob in log_probs]

    is_lost = lax.pmax(is_lost.astype(jnp.int32), call.shards)
    return lax.cond(is_lost, partial(_one_by_one, call, pairs), from_sums)


@_normalisers.defjvp
def _(call: Call, primals: tuple[Pairs], tangents: tuple[Pairs]) -> tuple:
    with call.settings():
        return jax.jvp(partial(_one_by_one, call), primals, tangents)


@jax.custom_batching.custom_vmap
def _anywhere(flags: Array) -> Array:
    """Also along the axes of `vmap`, which would otherwise run both branches."""
    return flags.any()


_anywhere.def_vmap(lambda size, is_mapped, flags: (_anywhere(flags), False))


def _one_by_one(call: Call, pairs: Pairs) -> list[_Softmaxes]:
    def softmaxes(queries: Array, keys: Array) -> _Softmaxes:
        keys = lax.all_gather(keys, call.shards, tiled=True)
        _, found = softmax_cross_entropy_with_integer_labels(
            LinearLogits(queries, keys.T, scale=pairs.scale),
            pairs.own,
            reduction="mean",
            statistics=_Softmaxes._fields,  # type: ignore[arg-type]
            implementation=call.implementation,
            memory_limit=call.memory_limit,
        )
        return _Softmaxes(**found)

    return [softmaxes(pairs.images, pairs.texts), softmaxes(pairs.texts, pairs.images)]


def _others(logits: Array, labels: Array) -> Array:
    return jnp.where(labels, 0.0, jnp.exp(logits))


def _misses(logits: Array, labels: Array, of_row: Array, of_column: Array, **_: Array) -> Array:
    return jnp.where(labels, 0.0, jnp.exp(logits - of_row) + jnp.exp(logits - of_column))


def _slope_of_the_loss(logits: Array, labels: Array, at_match: Array, **known: Array) -> Array:
    """Each logit's two probabilities, less 2 for a match."""
    return jnp.where(labels, at_match, _misses(logits, labels, **known))


_PAIRS = {"logits": Operand(Role.LOGITS), "labels": Operand(Role.ELEMENT)}
_OTHERS = Formula(_others, _others, Term.ELEMENT, _PAIRS)
_KNOWN = {"of_row": Role.TERM, "of_column": Role.CLASS, "at_match": Role.TERM}
_MISSES = Formula(
    _misses, _slope_of_the_loss, Term.ELEMENT, _PAIRS | {k: Operand(v) for k, v in _KNOWN.items()}
)
