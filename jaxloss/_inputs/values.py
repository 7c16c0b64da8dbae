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

# For each message: whether it applies, and an offending value to put into it.
Findings = dict[str, tuple[Array, Array]]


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
    invalid = ~domain.contains(value)
    if keep is not None:
        invalid &= keep
    # One reduction gives both answers: `nothing` is below every example.
    least = (jnp.iinfo if domain.of_indices else jnp.finfo)(value.dtype).min
    nothing, least = (least, least + 1) if domain.of_indices else (-jnp.inf, least)
    example = jnp.max(jnp.where(invalid, jnp.maximum(value, least), nothing), initial=nothing)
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
