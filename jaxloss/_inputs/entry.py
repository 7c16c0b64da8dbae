"""The door into every loss: one compiled call, then an error for any invalid value."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._inputs.checkify import reported
from jaxloss._inputs.values import Findings, require_choice
from jaxloss._positives import Positives

# Arguments that shape the program. All others are traced.
_STATIC = frozenset({"reduction", "axis", "axis_name", "implementation", "ignore_index", "formula"})


def entry(function: Callable[..., tuple[Array, Findings]]) -> Callable[..., Array]:
    """Compiles `function`, so that an eager call is as fused as one under `jit`."""

    def traced(static: tuple, arrays: dict[str, Any]) -> tuple[Array, Findings, Array | None]:
        options = dict(static)
        require_choice("implementation", options.get("implementation"), (None, "xla", "mosaic_gpu"))
        loss, findings = function(**options, **arrays)
        # One flag for all, because each that an eager call reads is a trip to the device.
        flags = [invalid for invalid, _ in findings.values()]
        return loss, findings, functools.reduce(jnp.logical_or, flags) if flags else None

    traced.__name__ = function.__name__.lstrip("_")
    compiled = jax.jit(traced, static_argnums=0)

    @functools.wraps(function)
    def call(**arguments: Any) -> Array:
        static, arrays = [], {}
        for name, value in arguments.items():
            if name in _STATIC:
                static.append((name, _hashable(name, value)))
            else:
                arrays[name] = _converted(name, value)
        loss, findings, any_invalid = compiled(tuple(static), arrays)
        if isinstance(any_invalid, jax.core.Tracer):
            return reported(loss, findings)
        if any_invalid:
            messages = [
                text.format(value) for text, (invalid, value) in findings.items() if invalid
            ]
            raise ValueError(" ".join(messages))
        return loss

    return call


def _hashable(name: str, value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be a Python value, not a traced array; mark it static.")
    if isinstance(value, jax.Array | np.ndarray):
        value = value.tolist()
    return tuple(value) if isinstance(value, list) else value


def _converted(name: str, value: Any) -> Any:
    """Lists and other array-likes, which `jit` would take for pytrees or refuse."""
    if value is None or isinstance(value, jax.Array | float | int):
        return value
    if isinstance(value, Positives):
        return Positives(_converted(name, value.indices))
    try:
        array = jnp.asarray(value) if isinstance(value, list | tuple) else np.asarray(value)
        jax.typeof(array)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a rectangular array of numbers, but this "
            f"{type(value).__name__} is not: {error}"
        ) from error
    if array.dtype != np.int64:
        return array
    # JAX would wrap these to 32 bits. An index must stay invalid, and a count stay large.
    if name == "labels":
        return array.clip(-(2**31), 2**31 - 1)
    return array.astype(np.float64) if name == "normalizer" else array
