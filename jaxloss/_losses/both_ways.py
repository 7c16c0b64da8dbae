"""CLIP's two softmaxes, over the rows and the columns of one matrix, in four matmuls.

One sweep sums `exp(z - shift)` along both axes, with the matches left out. Once both normalisers
are known, the two directions share their gradient's three matmuls.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._core.formula import Formula, Operand, Role, Term
from jaxloss._core.linear_logits import LinearLogits
from jaxloss._core.numerics import exp
from jaxloss._losses.one_label import softmax_cross_entropy_with_integer_labels
from jaxloss._losses.pairs import Call, Pairs
from jaxloss._pipeline import arguments

_HEADROOM = 20.0  # The shift lies this far below the mean match, as the other logits do.
_LEAST_SUM = 2.0**-90  # A smaller one may have lost terms to underflow.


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
    return loss(summed_misses(*pairs[:3]))


@_both_ways.defjvp
def _(call: Call, primals: tuple[Pairs], tangents: tuple[Pairs]) -> tuple[Array, Array]:
    with call.settings():
        loss, summed_misses = _at(call, primals[0])
        misses, change = jax.jvp(summed_misses, primals[0][:3], tangents[0][:3])
        return loss(misses), change


def _at(call: Call, pairs: Pairs) -> tuple[Callable[[Array], Array], Callable[..., Array]]:
    """The loss as a function of the mean of 1 - p; and that mean, with the loss's gradient.

    The tensor cores round the terms of a column's sum. The second sweep adds up the same terms
    unrounded, which corrects the logarithms to first order.
    """
    rows, columns = _normalisers(call, pairs)
    at_match = jnp.expm1(rows.log_prob) + jnp.expm1(columns.log_prob)

    def halved_mean(terms: Array) -> Array:
        return _mean(call, pairs, terms) / 2

    def loss(misses: Array) -> Array:
        correction = jnp.nan_to_num(misses + halved_mean(at_match), posinf=0.0)
        return lax.stop_gradient(correction) - halved_mean(rows.log_prob + columns.log_prob)

    def summed_misses(images: Array, texts: Array, scale: Array) -> Array:
        known = {"of_row": rows.logsumexp[:, None], "of_column": columns.logsumexp[None]}
        known |= {"at_match": at_match[:, None]}
        moved = pairs._replace(images=images, texts=texts, scale=scale)
        return call.mean_over_pairs(_MISSES, moved, None, weights=0.5, **known)

    return loss, summed_misses


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _normalisers(call: Call, pairs: Pairs) -> list[_Softmaxes]:
    """From one sweep, unless one shift cannot serve every row and column."""
    dtype = arguments.arithmetic_dtype(pairs[:3])
    scale = arguments.scalar("scale", pairs.scale).astype(dtype)
    matches = scale * (pairs.images.astype(dtype) * pairs.texts.astype(dtype)).sum(1)
    shift = _mean(call, pairs, matches) - _HEADROOM

    def total(weights: Array, bias: Array, unit: Array) -> Array:
        others = call.sum_over_pairs(_OTHERS, pairs, bias, weights=weights[:, None])
        return others + lax.psum(unit.sum(), call.shards)

    # The slopes in each row's weight and in each column's bias are the two sums. Without
    # `check_vma`, as in `pmap`, every slope comes times the number of devices.
    ones = jnp.ones_like(matches)
    *sums, devices = jax.grad(total, (0, 1, 2))(ones, -shift * ones, ones)
    sums = [slopes / devices for slopes in sums]
    keep = pairs.matches >= 0
    is_sound = (jnp.minimum(*sums) > _LEAST_SUM) & (jnp.maximum(*sums) < jnp.inf)
    is_lost = _anywhere(keep & ~is_sound)

    def from_sums() -> list[_Softmaxes]:
        odds = ((matches - shift) - jnp.log(jnp.where(keep, others, 1.0)) for others in sums)
        log_probs = (jnp.where(keep, jax.nn.log_sigmoid(x), 0.0) for x in odds)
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
        keys, ids = lax.all_gather((keys, pairs.ids), call.shards, tiled=True)
        _, found = softmax_cross_entropy_with_integer_labels(
            LinearLogits(queries, keys.T, scale=pairs.scale),
            pairs.matches,
            where=None if ids is None else ids[None] >= 0,
            ignore_index=None if ids is None else -1,
            class_ids=ids,
            reduction="mean",
            statistics=_Softmaxes._fields,  # type: ignore[arg-type]
            implementation=call.implementation,
            memory_limit=call.memory_limit,
        )
        return _Softmaxes(**found)

    return [softmaxes(pairs.images, pairs.texts), softmaxes(pairs.texts, pairs.images)]


def _mean(call: Call, pairs: Pairs, terms: Array) -> Array:
    """A masked pair's term must be 0."""
    return lax.psum(terms.sum(), call.shards) / call.unmasked(pairs).astype(terms.dtype)


def _others(logits: Array, labels: Array) -> Array:
    return jnp.where(labels, 0.0, exp(logits))


def _misses(logits: Array, labels: Array, of_row: Array, of_column: Array, **_: Array) -> Array:
    return jnp.where(labels, 0.0, exp(logits - of_row) + exp(logits - of_column))


def _slope_of_the_loss(logits: Array, labels: Array, at_match: Array, **known: Array) -> Array:
    """Each logit's two probabilities, less 2 for a match."""
    return jnp.where(labels, at_match, _misses(logits, labels, **known))


_PAIRS = {"logits": Operand(Role.LOGITS), "labels": Operand(Role.ELEMENT)}
_OTHERS = Formula(_others, _others, Term.ELEMENT, _PAIRS)
_KNOWN = {"of_row": Role.TERM, "of_column": Role.CLASS, "at_match": Role.TERM}
_MISSES = Formula(
    _misses, _slope_of_the_loss, Term.ELEMENT, _PAIRS | {k: Operand(v) for k, v in _KNOWN.items()}
)
