"""Floating-point building blocks, made only of operations that Mosaic GPU can lower."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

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

# A backend sets these while it traces a formula.
RECIPROCAL: ContextVar[Callable[[Array], Array]] = ContextVar("reciprocal", default=jnp.reciprocal)
ACCURACY: ContextVar[lax.AccuracyMode | None] = ContextVar("accuracy", default=None)


@contextlib.contextmanager
def using[T](setting: ContextVar[T], value: T) -> Iterator[None]:
    token = setting.set(value)
    try:
        yield
    finally:
        setting.reset(token)


def reciprocal(value: Array) -> Array:
    """`1 / value` for normal numbers, where a kernel can use a cheaper instruction."""
    return RECIPROCAL.get()(value)


def exp(value: Array) -> Array:
    return lax.exp(value, accuracy=ACCURACY.get())


def log(value: Array) -> Array:
    return lax.log(value, accuracy=ACCURACY.get())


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
    return jnp.where(small, 2.0 * t * series, log(1.0 + u))


def times(weight: Array, value: Array) -> Array:
    """`weight * value` with `0 * inf = 0`. NaN stays NaN."""
    return weight * jnp.where((weight == 0) & (jnp.abs(value) > -lowest(value.dtype)), 0.0, value)


def at_least(value: Array, floor: float) -> Array:
    """`maximum` that keeps its whole derivative at a tie, and keeps NaN."""
    return jnp.where(value < floor, floor, value)


def finite(logits: Array) -> Array:
    """Where the exponential is 0, a logit of -inf would make their product NaN."""
    return jnp.maximum(logits, lowest(logits.dtype) / 2)


def power(base: Array, exponent: Array | int) -> Array:
    """For a base of 0 or more, with `0 ** 0 = 1` and finite derivatives."""
    if isinstance(exponent, int):
        return base**exponent if exponent > 1 else base if exponent else jnp.ones_like(base)
    vanished = base <= 0
    found = exp(exponent * log(jnp.where(vanished, 1.0, base)))
    return jnp.where(vanished & (exponent != 0), 0.0, found)


def surprise_per_miss(surprise: Array, miss: Array) -> Array:
    """`surprise / miss`, where `surprise` is `-log(1 - miss)`. It tends to 1."""
    small = miss < 1e-6
    return jnp.where(small, 1.0 + 0.5 * miss, surprise * reciprocal(jnp.where(small, 1.0, miss)))


def poison(valid: Array, like: Array) -> Array:
    """A factor of 1 or NaN. Multiplying, unlike selecting, also reaches the gradient."""
    return jnp.where(valid, like.dtype.type(1), like.dtype.type("nan"))


def lowest(dtype: DTypeLike) -> float:
    """Where a maximum starts. It is finite, so that a row of -inf meets no inf - inf."""
    return float(jnp.finfo(dtype).min)


def ceil_div(a: Any, b: Any) -> Any:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def padded(array: Array, *shape: int) -> Array:
    """With zeros at the ends, up to `shape`."""
    return jnp.pad(array, [(0, full - size) for full, size in zip(shape, array.shape, strict=True)])
