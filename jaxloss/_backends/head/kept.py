"""Carries a block from the forward pass to the backward pass, as plain bits.

A residual's type is fixed when tracing, before an engine has chosen its blocks. Within one
compiled program, XLA cancels the unpacking against the packing.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax


def packed(arrays: object, size: int) -> Array:
    words = [lax.bitcast_convert_type(a, jnp.uint16).ravel() for a in jax.tree.leaves(arrays)]
    spare = size - sum(array.size for array in words)
    return jnp.concatenate([*words, jnp.zeros_like(words[-1], shape=spare)])


def unpacked[T](words: Array, types: T) -> T:
    start = 0

    def read(type_: jax.ShapeDtypeStruct) -> Array:
        nonlocal start
        each = type_.dtype.itemsize // words.itemsize
        own = words[start : (start := start + type_.size * each)]
        return lax.bitcast_convert_type(
            own.reshape(*type_.shape, *[each] * (each > 1)), type_.dtype
        )

    return jax.tree.map(read, types)
