"""Which values an operand may hold, and what the user is told about the others."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

# One bfloat16 step above 1: what mixing or normalising in half precision can add.
ROUNDING = 2.0**-7


@dataclasses.dataclass(frozen=True)
class Domain:
    description: str
    low: float = -math.inf
    high: float = math.inf
    # How far outside a value may lie. It is then clamped.
    slack: float = 0.0
    whole: bool = False
    hint: str = ""

    def contains(self, value: Any) -> Any:
        inside = value >= self.low - self.slack if self.slack else value >= self.low
        if self.high is not math.inf:
            inside &= value <= (self.high + self.slack if self.slack else self.high)
        return inside & (value == jnp.floor(value)) if self.whole else inside

    def admit(self, value: Array) -> Array:
        """`value` as a formula gets it: clamped, or NaN if it is invalid."""
        clamped = value
        if self.slack:
            clamped = jnp.maximum(clamped, self.low)
            clamped = clamped if self.high is math.inf else jnp.minimum(clamped, self.high)
        return jnp.where(self.contains(value), clamped, jnp.nan)

    def message(self, name: str) -> str:
        """With `{}` for an offending value."""
        return f"{name} must be {self.description}, but holds {{}}. {self.hint}".strip()


FRACTION = Domain("in [0, 1]", 0.0, 1.0)
NOT_NEGATIVE = Domain("at least 0", 0.0)
FINITE = Domain("finite", -3.4e38, 3.4e38)
POSITIVE = Domain("above 0", 2.0**-126)
BINARY_LABEL = Domain(
    "in [0, 1]",
    0.0,
    1.0,
    ROUNDING,
    hint="Turn ±1 labels into (labels + 1) / 2, mask missing ones with where=, "
    "and check that the predictions come first.",
)
# Dense class labels may be counts, so they have no upper bound. `is_mass` narrows the lower one.
CLASS_MASS = Domain(
    "at least 0",
    -ROUNDING,
    hint="Pass a signed factor, such as an advantage, as weights=. Mask missing labels with "
    "where=, and check that the predictions come first.",
)


def is_mass(label: Array, positive_sum: Array) -> Array:
    """Whether a label is at least 0, but for the rounding of the positive labels in its row."""
    return label >= -ROUNDING * jnp.minimum(positive_sum, 1.0)
