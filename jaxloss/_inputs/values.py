"""Invalid values: finding them on the device, and what the user is told."""

import dataclasses
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxloss import _positives
from jaxloss._formulas import domains
from jaxloss._formulas.numerics import poison
from jaxloss._inputs import arrays
from jaxloss._xla import fusion, sums

# For each message: whether it applies, and an offending value to put into it.
Findings = dict[str, tuple[Array, Array]]

_LARGE = 2**17  # From this size a CPU counts the invalid values before it looks for one.


@dataclasses.dataclass(frozen=True)
class Domain:
    contains: Callable[[Any], Any]
    description: str
    hint: str = ""
    of_indices: bool = False

    def message(self, name: str) -> str:
        return f"{name} must be {self.description}, but holds {{}}. {self.hint}".strip()


_USE_SIGMOID = "If these are logits, use sigmoid_binary_cross_entropy."
_USE_SOFTMAX = "If these are logits, use a softmax_cross_entropy loss."

PROBABILITY = Domain(domains.is_probability, "in [0, 1]", _USE_SIGMOID)
CLASS_PROBABILITY = Domain(domains.is_rounded_probability, "in [0, 1]", _USE_SOFTMAX)
BINARY_LABEL = Domain(
    domains.is_rounded_probability,
    "in [0, 1]",
    "Turn ±1 labels into (labels + 1) / 2, mask missing ones with where=, "
    "and check that the predictions come first.",
)
CLASS_MASS = Domain(
    domains.is_class_mass,
    "at least 0",
    "Mask missing labels with where=, and check that the predictions come first.",
)
FRACTION = Domain(domains.is_probability, "in [0, 1]")
NOT_NEGATIVE = Domain(lambda value: value >= 0, "at least 0")
POSITIVE = Domain(lambda value: value > 0, "above 0")


def class_index(classes: int) -> Domain:
    return Domain(
        partial(domains.is_class_index, classes=classes),
        f"class indices in [0, {classes})",
        "Classes count from 0. Skip padding with ignore_index= or where=.",
        of_indices=True,
    )


def require_choice(name: str, value: Any, choices: tuple) -> None:
    if value not in choices:
        raise ValueError(
            f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}."
        )


def option(name: str, value: Any, domain: Domain, neutral: float | None = None) -> Any:
    """Checks a plain number at once, even under `jit`. None if it changes nothing."""
    if not isinstance(value, numbers.Real):
        return value
    if not domain.contains(value):
        raise ValueError(domain.message(name).format(value))
    return None if value == neutral else float(value)


def find(name: str, value: Array, domain: Domain, keep: Array | None = None) -> Findings:
    """Looks for values outside `domain`.

    Under `jit` nothing reads the result, so the search is dropped.
    """
    if value.dtype == jnp.bool_:
        return {}
    value = lax.stop_gradient(value)
    if not domain.of_indices:
        value = value.astype(arrays.arithmetic_dtype([value]))
    operands = {"value": value} if keep is None else {"value": value, "keep": keep}

    def is_invalid(part: dict[str, Array]) -> Array:
        return ~domain.contains(part["value"]) & part.get("keep", True)

    # One reduction gives both answers: `nothing` is below every example.
    least = (jnp.iinfo if domain.of_indices else jnp.finfo)(value.dtype).min
    nothing, least = (least, least + 1) if domain.of_indices else (-jnp.inf, least)

    def search() -> Array:
        examples = jnp.where(is_invalid(operands), jnp.maximum(value, least), nothing)
        return jnp.max(examples, initial=nothing)

    if fusion.on_one_cpu(operands.values()) and value.size >= _LARGE:
        # A CPU can count without writing an array, and there is seldom anything to find.
        axes = range(-value.ndim, 0)
        count = sums.over(axes, lambda part: is_invalid(part).astype(jnp.float32), operands)
        example = lax.cond(
            count.reshape(()) > 0, search, lambda: jnp.full_like(value, nothing, shape=())
        )
    else:
        example = search()
    return {domain.message(name): (example != nothing, example)}


def poisoned(name: str, value: Array, domain: Domain) -> tuple[Array, Findings]:
    """A small float operand, with NaN where it is invalid."""
    return domains.within(domain.contains, value), find(name, value, domain)


def positives(
    labels: _positives.Positives, shape: arrays.Shape, keep: Array | None
) -> tuple[Array, Array, Findings]:
    """The indices for logits of `shape`, and a factor that is NaN for each invalid row."""
    indices = arrays.positives(labels, shape[:-1])
    domain = Domain(
        lambda value: domains.is_class_index(value, shape[-1]) | (value == -1),
        f"class indices in [0, {shape[-1]}) or -1",
        "Classes count from 0, and -1 is the only padding.",
        of_indices=True,
    )
    valid = domain.contains(indices).all(-1, keepdims=True)
    validity = poison(valid if keep is None else valid | ~keep, jnp.float32(0))
    return _positives.prepared(indices), validity, find("Positives.indices", indices, domain, keep)
