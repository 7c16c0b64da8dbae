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

    def traced(static: tuple, arrays: dict[str, Any]) -> tuple[Array, Findings]:
        options = dict(static)
        require_choice("implementation", options.get("implementation"), (None, "xla", "mosaic_gpu"))
        return function(**options, **arrays)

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
        loss, findings = compiled(tuple(static), arrays)
        pending = {}
        for message, (invalid, example) in findings.items():
            if isinstance(invalid, jax.core.Tracer):
                pending[message] = invalid, example
            elif invalid:
                raise ValueError(message.format(example))
        return reported(loss, pending) if pending else loss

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
    if array.dtype == np.int64:
        # JAX would wrap these to 32 bits, which can turn an invalid index into a valid one.
        return array.clip(-(2**31), 2**31 - 1)
    return array
