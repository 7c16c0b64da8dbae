"""Goes over the classes a piece at a time, to bound what XLA makes of a matmul's factors."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax


def in_pieces[T](width: int, size: int, step: Callable[[Array, int, T], T], carried: T) -> T:
    """`step` gets a piece's start and size."""
    count, left_over = divmod(width, size)
    if (count, left_over) == (1, 0):
        return step(jnp.int32(0), size, carried)
    # The piece that is left over goes first, or XLA would copy what the loop carries.
    carried = step(jnp.int32(count * size), left_over, carried) if left_over else carried
    return lax.fori_loop(
        jnp.int32(0), jnp.int32(count), lambda i, c: step(i * size, size, c), carried
    )


def cut(array: Array, start: Array, size: int, axis: int = 1) -> Array:
    is_whole = size == array.shape[axis]
    return array if is_whole else lax.dynamic_slice_in_dim(array, start, size, axis)


def put(start: Array, array: Array, piece: Array, axis: int = 1) -> Array:
    if piece.shape == array.shape:
        return piece.astype(array.dtype)
    return lax.dynamic_update_slice_in_dim(array, piece.astype(array.dtype), start, axis)
