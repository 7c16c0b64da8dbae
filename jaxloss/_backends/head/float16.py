"""An array as float16 times powers of two: TensorFloat-32's mantissa, at twice its rate.

The largest entry that shares a unit lies in [2¹⁴, 2¹⁵). One that is 2⁻²⁸ of it still has all its
bits, and no smaller one is off by more than 2⁻³⁹ of it.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

CEILING = 2.0**15


class Scaled(NamedTuple):
    values: Any
    units: Any = None  # None stands for 1.


def unit_for(largest: Array) -> Array:
    """A power of two. It and its reciprocal are normal numbers, whatever `largest` is."""
    exponent = lax.bitcast_convert_type(largest, jnp.int32) & 0x7F800000
    power = lax.bitcast_convert_type(exponent, jnp.float32)
    return jnp.minimum(jnp.maximum(power, 2.0**-112), 2.0**126) * (2 / CEILING)


def scaled(array: Array, axis: int) -> Scaled:
    """With one unit along `axis`. An infinite entry does not harm its neighbours."""
    if array.dtype == jnp.float16:
        return Scaled(array)
    array = array.astype(jnp.float32)
    units = unit_for(jnp.abs(array).max(axis, keepdims=True, where=jnp.isfinite(array), initial=0))
    return Scaled((array * (1 / units)).astype(jnp.float16), units)


def in_units(array: Array, units: Array | None) -> Array:
    return array if units is None else array.astype(jnp.float32) * units.astype(jnp.float32)
