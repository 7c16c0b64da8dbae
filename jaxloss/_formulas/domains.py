"""Which values are valid. Formulas turn the others into NaN; input checks name them."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxloss._formulas.numerics import poison

# One bfloat16 step above 1: what mixing or normalising in half precision can add.
ROUNDING_SLACK = 2.0**-7


def is_probability(value: Array) -> Array:
    return (value >= 0) & (value <= 1)


def is_rounded_probability(value: Array) -> Array:
    return jnp.abs(value - 0.5) <= 0.5 + ROUNDING_SLACK


def is_class_mass(value: Array) -> Array:
    """Dense class labels may be counts, so they have no upper bound."""
    return value >= -ROUNDING_SLACK


def is_class_index(value: Array, classes: int) -> Array:
    return (value >= 0) & (value < classes)


def within(domain: Callable[[Array], Array], value: Array) -> Array:
    """`value`, with NaN in it and in its gradient wherever it leaves `domain`."""
    return value * poison(domain(value), value)


def binary_labels(labels: Array, like: Array) -> Array:
    """Labels as floats of the dtype of `like`. Booleans cannot be invalid."""
    if labels.dtype == jnp.bool_:
        return labels.astype(like.dtype)
    return within(is_rounded_probability, labels)
