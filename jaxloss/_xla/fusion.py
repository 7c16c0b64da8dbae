"""Identities that steer how XLA fuses. None changes a result; each was measured."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._mesh import devices_unseen

_TWO_VECTORS = 16


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def on_one_cpu(arrays: Collection[Array]) -> bool:
    """Whether the arrays can be cut into runs, with no data moving between devices."""
    has_elements = all(isinstance(array.size, int) and array.size for array in arrays)
    return on_cpu() and has_elements and devices_unseen(arrays) == 1


def columns(width: int) -> Array:
    """`arange`. A CPU reads a long one faster than it counts, which it does in 64 bits."""
    counted = jnp.arange(width, dtype=jnp.int32)
    is_read = on_one_cpu([counted]) and width > 2 * _TWO_VECTORS
    return lax.optimization_barrier(counted) if is_read else counted


def for_each_element(mask: Array, like: Array) -> Array:
    """A mask of whole rows, as a CPU applies it fastest to `like`.

    LLVM would branch on it once a row, and then not vectorise rows narrower than two vectors.
    """
    if like.ndim and on_one_cpu([like]) and mask.shape[-1] < like.shape[-1] < _TWO_VECTORS:
        columns = lax.broadcasted_iota(jnp.int32, like.shape, like.ndim - 1)
        return columns < jnp.where(mask, _TWO_VECTORS, 0)
    return mask


@jax.custom_jvp
def disguised(array: Array) -> Array:
    """`array`, in a form that XLA does not recognise.

    XLA writes an expensive result to memory if both value and gradient use it. Given a
    disguised input for one of them it computes that twice instead, and on a GPU it
    fuses the two, whereupon LLVM merges the repeats.
    """
    bits = lax.bitcast_convert_type(array, f"int{8 * array.itemsize}")
    return lax.bitcast_convert_type(bits | bits, array.dtype)


@jax.custom_jvp
def fenced(terms: Array) -> Array:
    """A select, at which XLA's pattern matching stops.

    On a CPU, the library that takes a sum also takes the arithmetic around it, and each
    input of that arithmetic is written to memory.
    """
    return jnp.where(terms == terms, terms, jnp.nan)


@jax.custom_jvp
def unmerged(partial_sums: Array) -> Array:
    """Keeps XLA from joining two sums."""
    return lax.optimization_barrier(partial_sums)


for _identity in (disguised, fenced, unmerged):
    _identity.defjvps(lambda tangent, *_: tangent)
