"""Plain arithmetic with careful derivatives. These are for XLA; kernels cannot lower them.

Guarding the value, as in `log(where(p == 0, 1, p))`, would cost every call its selects.
These guard only the derivative, which most calls never take.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._formulas.numerics import times


@jax.custom_jvp
def moving_only_where(keep: Array, value: Array) -> Array:
    """`value`, whose gradient is exactly 0 outside `keep`, even if NaN flows back there."""
    return jnp.where(keep, value, value)  # Broadcasts, and compiles to nothing.


@moving_only_where.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return moving_only_where(*primals), jnp.where(primals[0], tangents[1], 0.0)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def floored(value: Array, floor: float) -> Array:
    """`maximum`, with a derivative that selects, so that none leaks from under the floor."""
    return jnp.maximum(value, floor)


@floored.defjvp
def _(floor: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return floored(*primals, floor), jnp.where(primals[0] < floor, 0.0, tangents[0])


@jax.custom_jvp
def quotient(top: Array, bottom: Array) -> Array:
    """Division. JAX's own derivative squares `bottom`, and 1e-20 squared is 0 in float32."""
    return top / bottom


@quotient.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    result = quotient(*primals)
    return result, (tangents[0] - result * tangents[1]) / primals[1]


@jax.custom_jvp
def product(weight: Array, value: Array) -> Array:
    """`times`, with a gradient in `value` that does not wait for `value` itself."""
    return times(weight, value)


@partial(product.defjvp, symbolic_zeros=True)
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    parts = [
        tangent * other
        for tangent, other in zip(tangents, reversed(primals), strict=True)
        if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
    ]
    return product(*primals), sum(parts[1:], parts[0])
