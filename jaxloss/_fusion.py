"""Identities that steer how XLA fuses. None changes a result; each was measured."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._mesh import devices_unseen

_RUN = 512  # Terms in the first stage of a long sum on a GPU.
_LONG_SUM = 2**24


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


@jax.custom_jvp
def disguised(array: Array) -> Array:
    """`array`, in a form that XLA does not recognise.

    XLA writes an expensive result to memory if both value and gradient use it. Given a
    disguised input for one of them it computes that twice instead, and on a GPU it
    fuses the two, whereupon LLVM merges the repeats.
    """
    bits = lax.bitcast_convert_type(array, f"int{8 * array.itemsize}")
    return lax.bitcast_convert_type(bits | bits, array.dtype)


disguised.defjvps(lambda tangent, *_: tangent)


def fast_sum(terms: Array, axes: Sequence[int]) -> Array:
    """The sum over negative `axes`, which keep a size of 1."""
    if on_cpu():
        # The CPU backend hands a sum and the arithmetic before it to a library that has no
        # select, and writes each input of that arithmetic to memory. A select stops it.
        return _selected(terms).sum(axes, keepdims=True)

    trailing = next(count for count in range(terms.ndim + 1) if -count - 1 not in axes)
    kept, summed = terms.shape[: terms.ndim - trailing], terms.shape[terms.ndim - trailing :]
    is_long = isinstance(terms.size, int) and terms.size >= _LONG_SUM
    runs, left_over = divmod(math.prod(summed), _RUN) if is_long else (0, 1)
    if jax.default_backend() == "gpu" and not left_over and devices_unseen([terms]) == 1:
        # XLA's fastest fused sum is over short runs.
        partial_sums = _unmerged(terms.reshape(*kept, runs, _RUN).sum(-1))
        terms = partial_sums.reshape(*kept, *(1,) * (trailing - 1), runs)
    return terms.sum(axes, keepdims=True)


@jax.custom_jvp
def _selected(terms: Array) -> Array:
    return jnp.where(terms == terms, terms, jnp.nan)


_selected.defjvps(lambda tangent, *_: tangent)


@jax.custom_jvp
def _unmerged(partial_sums: Array) -> Array:
    """Keeps XLA from joining two sums. The cotangent needs no such barrier."""
    return lax.optimization_barrier(partial_sums)


_unmerged.defjvps(lambda tangent, *_: tangent)
