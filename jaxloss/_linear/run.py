"""Runs the last layer's loss on each shard, by a kernel or by XLA."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss import _dispatch, _hardware, _mesh
from jaxloss._autodiff import differentiable
from jaxloss._job import Evaluate, Operands
from jaxloss._linear import ring, xla
from jaxloss._linear.chunks import PER_CLASS

# Below this many logits, XLA's three matmuls take less than the kernel's extra launches.
_MIN_LOGITS = 2**24
_MIN_SIDE = 64  # The kernel pads examples and classes to 128.
_BY_EXAMPLE = ("features", "positives", "poison")


def run(
    operands: Operands, dtype: np.dtype, implementation: str | None, ring_axes: tuple[str, ...]
) -> Array:
    """`ring_axes` are manual mesh axes that split both the examples and the classes."""
    # Read now: the gradient is traced later, perhaps outside the user's `with` block.
    precision = jax.config.jax_default_matmul_precision
    evaluate = _dispatch.select(_routes(dtype, precision), implementation)
    if not _mesh.mesh_of(operands.values()).explicit_axes:
        return _run_local(evaluate, ring_axes, (), ring_axes, operands)

    examples = _mesh.layout_of(operands["features"])[:-1]
    classes = _mesh.layout_of(operands["kernel"])[1]
    example_axes = tuple(name for names in examples for name in names)
    layouts = {
        **dict.fromkeys(_BY_EXAMPLE, (*examples, ())),
        "weights": examples if operands["weights"].ndim else (),
        "kernel": ((), classes),
        "bias": (classes,),
        "pos_weight": (classes,),
        "scale": (),
    }
    shared = ring_axes + tuple(name for name in classes if name in example_axes)
    summed = tuple(dict.fromkeys(ring_axes + example_axes + classes))
    local = partial(_run_local, evaluate, shared, classes, summed)
    return _mesh.on_each_shard(local, operands, layouts, ())


def _run_local(
    evaluate: Evaluate,
    ring_axes: tuple[str, ...],
    class_shards: tuple[str, ...],
    summed: tuple[str, ...],
    operands: Operands,
) -> Array:
    examples = math.prod(operands["features"].shape[:-1])
    operands = {
        name: value.reshape(examples, value.shape[-1]) if name in _BY_EXAMPLE else value
        for name, value in operands.items()
    }
    operands["weights"] = operands["weights"].reshape(examples if operands["weights"].ndim else 1)
    class_shards = tuple(name for name in ring_axes if name not in class_shards) + class_shards
    first_class = _mesh.first_column(class_shards, operands["kernel"].shape[1])
    operands["first_class"] = jnp.asarray(first_class, jnp.int32)
    axes = _mesh.varying_axes(*operands.values())
    operands = {name: _mesh.varying(value, axes) for name, value in operands.items()}

    def on_these_classes(operands: Operands, wanted: frozenset[str]) -> tuple[Array, Operands]:
        operands = dict(operands)
        operands["positives"] = _mesh.local_columns(
            operands["positives"], operands.pop("first_class")
        )
        return evaluate(operands, wanted)

    whole = on_these_classes
    if ring_axes:
        whole = partial(ring.evaluate, on_these_classes, ring_axes, (*PER_CLASS, "first_class"))
    loss = differentiable(whole, operands)
    return lax.psum(loss, summed) if summed else loss


def _routes(dtype: np.dtype, precision: Any) -> _dispatch.Routes:
    def kernel(operands: Operands, wanted: frozenset[str]) -> tuple[Array, Operands]:
        from jaxloss._kernels.linear import chunk  # Importing Pallas takes a second.

        return chunk.evaluate(operands, wanted)

    def obstacle(operands: Operands) -> str | None:
        if _hardware.compute_capability() != _hardware.HOPPER:
            return "the tensor-core kernel needs compute capability 9.0 exactly"
        found = {str(operands[name].dtype) for name in ("features", "kernel")}
        if found != {"bfloat16"} or dtype != jnp.float32:
            found = found - {"bfloat16"} or {str(dtype)}
            return f"the tensor-core kernel takes bfloat16, not {' and '.join(sorted(found))}"
        return None

    def kernel_wins(operands: Operands, _: frozenset[str]) -> bool:
        examples, classes = len(operands["features"]), operands["kernel"].shape[1]
        return examples * classes >= _MIN_LOGITS and min(examples, classes) >= _MIN_SIDE

    return _dispatch.Routes(
        xla=partial(xla.evaluate, dtype, precision),
        xla_on_whole_batch=partial(xla.evaluate, dtype, precision),
        kernel=kernel,
        kernel_slopes=frozenset({"features", "kernel", "bias", "scale"}),
        obstacle=obstacle,
        kernel_wins=kernel_wins,
        wins_rescaled=lambda operands: True,
        batches=False,
    )
