"""All that the package reads of JAX beyond its public API."""

import math
from typing import Any

import jax

from jaxloss._core.backend import Target

# This is `jax.extend.core.Primitive`. Importing it from there would load parts of Pallas.
Primitive: Any = type(jax.lax.add_p)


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


def is_fusable(predictions: Any) -> bool:
    """Whether a cast, a slice or some scaling has just made `predictions`.

    XLA fuses that into its own loss, where a kernel would force it through memory: twice the
    time for `logits.astype(float32)`. If these attributes go,
    the answer is False, and only that speed is lost.
    """
    if not isinstance(predictions, jax.core.Tracer):
        return False
    if not hasattr(predictions, "parent"):  # The tracers of `grad` and of `vmap` wrap another.
        return is_fusable(getattr(predictions, "primal", getattr(predictions, "val", None)))
    source = predictions.parent
    name = getattr(getattr(source, "primitive", None), "name", None)
    if name in ("reshape", "squeeze"):
        return any(map(is_fusable, getattr(source, "in_tracers", ())))
    return name in ("convert_element_type", "slice", "dynamic_slice", "mul", "div", "tanh")
