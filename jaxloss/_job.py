"""One loss to compute, after its arguments are checked. XLA and the kernels both run these.

Operands travel beside the job in a dict. All have the rank of `"predictions"`, with
size 1 where they broadcast. A formula receives them by name, except for these:

- `"weights"`, `"poison"` (1, or NaN for an invalid row) and `"where"` act on each term;
- `"scale"` multiplies the sum: it is 1 over the reduction's divisor;
- `"positives"` holds indices on its last axis, and reaches the formula as `labels`;
- `"unscaled"` only helps to choose the route: see `_cotangent`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._formulas.numerics import times

Operands = dict[str, Array]
# Computes a loss and, for the named operands, the slope of each output in each element.
Evaluate = Callable[[Operands, frozenset[str]], tuple[Array, Operands]]

_AROUND_FORMULA = frozenset({"weights", "poison", "where", "scale", "positives"})
_INDICES = frozenset({"indices", "positives"})


@dataclasses.dataclass(frozen=True)
class Job:
    formula: Callable[..., Any]
    dtype: np.dtype
    # Axes count from the end, so `vmap` can add axes in front.
    sum_axes: tuple[int, ...]
    # Set when the formula takes a `Row`. It is then one of `sum_axes`.
    class_axis: int | None
    # The manual mesh axes that the classes are split over.
    class_shards: tuple[str, ...]
    implementation: str | None

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        rank = len(shape)
        return tuple(1 if axis - rank in self.sum_axes else n for axis, n in enumerate(shape))

    def widened(self, name: str, value: Array) -> Array:
        """An operand in the dtype of the arithmetic. Masks and indices stay as they are."""
        return value if name in _INDICES or value.dtype == jnp.bool_ else value.astype(self.dtype)


def formula_operands(operands: Operands) -> Operands:
    return {name: value for name, value in operands.items() if name not in _AROUND_FORMULA}


def weigh(terms: Array, operands: Operands, multiply: Callable = times) -> Array:
    """Applies whichever of weights, poison and mask are among `operands`."""
    if "weights" in operands:
        terms = multiply(operands["weights"], terms)
    if "poison" in operands:
        terms = terms * operands["poison"]
    return jnp.where(operands["where"], terms, 0.0) if "where" in operands else terms


def scaled(sums: Array, operands: Operands, multiply: Callable = times) -> Array:
    return multiply(operands["scale"], sums) if "scale" in operands else sums


def slope_dtype(dtype: np.dtype) -> np.dtype:
    """How a gradient is stored before the cotangent is known.

    A float16 slope divided by the batch size underflows before loss scaling can lift it.
    """
    return np.dtype(np.float32) if dtype == np.float16 else dtype
