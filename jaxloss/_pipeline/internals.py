"""All that the package reads of JAX beyond its public API."""

import itertools
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jaxloss._core.backend import Target

# This is `jax.extend.core.Primitive`. Importing it from there would load parts of Pallas.
Primitive: Any = type(jax.lax.add_p)
# Its `Jaxpr` and `JaxprEqn`.
type Jaxpr = Any
type Equation = Any

_JAX = f"{Path(jax.__file__).parent}{os.sep}"
_CALLED_BY_USERS = re.compile(r"\b(nn|numpy|ops|scipy)\W\w+\.py$")


def target_of(platform: str, context: Any) -> Target:
    """Reads JAX's lowering context."""
    module = context.module_context
    axes = module.axis_context
    if hasattr(axes, "manual_axes"):  # Inside `shard_map`.
        sizes = [size for name, size in axes.mesh.shape.items() if name not in axes.manual_axes]
        devices = math.prod(sizes)
    else:
        devices = axes.num_devices
    is_portable = module.lowering_parameters.for_export or module.backend is None
    return Target(platform, devices, () if is_portable else tuple(module.backend.devices()))


def is_literal(variable: Any) -> bool:
    return hasattr(variable, "val")


def evaluated(jaxpr: Jaxpr, equation: Equation, values: Sequence[Any]) -> list[Any]:
    """One equation of `jaxpr`, with its place in the source and its name for a profile."""
    given = {
        v: value for v, value in zip(equation.invars, values, strict=True) if not is_literal(v)
    }
    names = jaxpr.debug_info.with_unknown_names()
    alone = jaxpr.__class__([], [*given], equation.outvars, [equation], equation.effects, names)
    return jax.core.eval_jaxpr(alone, [], *given.values())


def written_as(jaxpr: Jaxpr, equation: Equation) -> str:
    """The function of JAX that the user called, such as "softmax", and its primitive."""
    frames = getattr(equation.source_info.traceback, "frames", [])
    places = [(f.function_name, f.file_name) for f in frames]
    places = list(itertools.takewhile(lambda place: place[1].startswith(_JAX), places))
    for own in filter(None, [equation.params.get("call_jaxpr"), jaxpr]):
        places.append((own.debug_info.func_name, own.debug_info.func_filename or ""))
    names = [
        name.strip("_").removeprefix("operator_")
        for name, file in places
        if file.startswith(_JAX) and _CALLED_BY_USERS.search(file) and name.isidentifier()
    ]
    primitive = equation.primitive.name
    return f"{names[-1]} ({primitive})" if names and names[-1] != primitive else primitive


def is_transposed(kernel: Any) -> bool:
    """Whether `kernel` is a transpose, as a tied head's is.

    A kernel that reads the matrix as it lies in memory needs no copy of it.
    """
    return _maker(kernel, ("stop_gradient", "convert_element_type", "slice")) == "transpose"


def is_fusable(predictions: Any) -> bool:
    """Whether a cast, a slice or some scaling has just made `predictions`.

    XLA fuses that into its own loss, where a kernel would force it through memory: twice the
    time for `logits.astype(float32)`.
    """
    name = _maker(predictions, ("reshape", "squeeze"))
    return name in ("convert_element_type", "slice", "dynamic_slice", "mul", "div", "tanh")


def _maker(array: Any, skipped: tuple[str, ...]) -> str | None:
    """The last primitive that `array` went through. If JAX stops telling, only speed is lost."""
    if not isinstance(array, jax.core.Tracer):
        return None
    if not hasattr(array, "parent"):  # The tracers of `grad` and of `vmap` wrap another.
        return _maker(getattr(array, "primal", getattr(array, "val", None)), skipped)
    name = getattr(getattr(array.parent, "primitive", None), "name", None)
    if name in skipped:
        return _maker(getattr(array.parent, "in_tracers", [None])[0], skipped)
    return name
