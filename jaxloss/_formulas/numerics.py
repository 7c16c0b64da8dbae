"""Floating-point building blocks, made only of operations that Mosaic GPU can lower."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

# Kernels pass a cheaper division. Formulas use it only for divisors in [1, 2].
Divide = Callable[[Array, Array], Array]

# Minimax fit of (log1p(u) - u) / u**2 on [0, 1], highest power first.
# In float32, log1p comes out within 3.9e-7 relative.
_LOG1P_SERIES = (
    -0.008778959,
    0.044986654,
    -0.10902293,
    0.1784721,
    -0.24536867,
    0.33284065,
    -0.4999818,
)


def log1p_unit(u: Array) -> Array:
    """`log1p` on [0, 1]: it lowers in kernels, and under XLA it beats the library's."""
    if u.dtype == jnp.float64:
        return jnp.log1p(u)
    series: Array | float = _LOG1P_SERIES[0]
    for coefficient in (*_LOG1P_SERIES[1:], 1.0):
        series = series * u + coefficient
    return series * u


def log1p(u: Array) -> Array:
    """`log1p` on (-1, inf), for one value a row."""
    small = jnp.abs(u) < 0.25
    near = jnp.where(small, u, 0.0)
    # log1p(u) = 2 atanh(t); with |t| <= 1/7 nine terms reach float64 precision.
    t = near / (2.0 + near)
    series: Array | float = 1 / 17
    for power in range(15, 0, -2):
        series = series * (t * t) + 1 / power
    return jnp.where(small, 2.0 * t * series, jnp.log(1.0 + u))


def times(weight: Array, value: Array) -> Array:
    """`weight * value` with `0 * inf = 0`. NaN stays NaN."""
    return weight * jnp.where((weight == 0) & (jnp.abs(value) == jnp.inf), 0.0, value)


def at_least(value: Array, floor: float) -> Array:
    """`maximum` that keeps its whole derivative at a tie, and keeps NaN."""
    return jnp.where(value < floor, floor, value)


def poison(valid: Array, like: Array) -> Array:
    """A factor of 1 or NaN. Multiplying, unlike selecting, also reaches the gradient."""
    return jnp.where(valid, like.dtype.type(1), like.dtype.type("nan"))
