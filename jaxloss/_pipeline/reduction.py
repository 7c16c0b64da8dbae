"""What each reduction divides by."""

import math
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._core import mesh
from jaxloss._core.formula import Role, Term, unmasked
from jaxloss._core.job import Job, masked
from jaxloss._core.numerics import at_least, times
from jaxloss._core.operands import Key, Operands, Shape
from jaxloss._pipeline.sharding import Layout


def factor(
    reduction: str,
    normalizer: Array | None,
    batch: Any,
    job: Job,
    operands: Operands,
    layout: Layout,
) -> Array:
    """1 over the divisor. It is known before the loss is, so a kernel can fold it in.

    `batch` is the size of the first axis of the whole predictions.
    """
    shape = job.shape(operands)
    one = jnp.ones((1,) * len(shape), job.dtype)
    if normalizer is not None:
        if reduction != "sum":
            raise ValueError(f"normalizer needs reduction='sum', but reduction is {reduction!r}.")
        return 1 / _one_for_zero(normalizer.astype(job.dtype))
    if reduction in ("none", "sum"):
        return one
    if reduction == "batchmean":
        return one / _as_float(batch, job)

    if layout.ring:  # This device's examples meet the classes of the whole ring.
        gather = partial(lax.all_gather, axis_name=layout.ring, axis=len(shape) - 1, tiled=True)
        masks = sorted(layout.per_class & {Key.WEIGHTS, Key.WHERE})
        operands = operands | {name: gather(operands[name]) for name in masks}
        shape = (*shape[:-1], mesh.whole_size(shape[-1], layout.ring))
        classes = tuple(name for name in layout.axes[-1] if name not in layout.ring)
        layout = Layout((*layout.axes[:-1], classes))
    is_elementwise = job.formula.term is Term.ELEMENT
    axes = [axis for axis in job.sum_axes if is_elementwise or axis != job.class_axis]
    weights = one if reduction == "mean" else _term_weights(one, job, operands)
    if Key.WHERE in operands:
        weights = jnp.where(operands[Key.WHERE], weights, 0.0)
    total = _sum_of_broadcast(weights, shape, axes, job, layout)
    if reduction == "weighted_mean":
        return jnp.where(total == 0, 0.0, 1 / _one_for_zero(total))
    # The mean of masked terms is 0. That of no terms is 0 times infinity: NaN.
    return 1 / (total if any(shape[axis] == 0 for axis in axes) else _one_for_zero(total))


def _term_weights(one: Array, job: Job, operands: Operands) -> Array:
    """`weights`, times the class weight of each example's label."""
    weights = operands.get(Key.WEIGHTS, one).astype(job.dtype)
    if "class_weights" not in operands:
        return weights
    class_weights = unmasked(operands, operands["class_weights"].astype(job.dtype))
    if job.role("labels") is Role.EXAMPLE:
        of_label = mesh.pick(class_weights, operands["labels"], job.class_axis, job.class_shards)
    elif Key.VALUES in operands:
        each = mesh.pick_each(class_weights, operands[Key.INDICES], job.class_shards)
        used = (operands[Key.INDICES] >= 0) & (each != 0) & operands.get(Key.WHERE, True)
        of_label = times(jnp.where(used, operands[Key.VALUES], 0.0), each).sum(-1, keepdims=True)
    else:
        labels = at_least(masked(operands["labels"].astype(job.dtype), operands), 0.0)
        of_label = times(labels, class_weights).sum(job.class_axis, keepdims=True)
        of_label = lax.psum(of_label, job.class_shards)
    # Both factors are masked, so that NaN in one cannot reach the other's gradient.
    keep = operands.get(Key.WHERE, True)
    return jnp.where(keep, weights, 0.0) * jnp.where(keep, of_label, 0.0)


def _sum_of_broadcast(
    array: Array, shape: Shape, axes: list[int], job: Job, layout: Layout
) -> Array:
    """The sum over `axes` and over all devices of `array`, as if it had `shape`."""
    total = mesh.sum_over(array.sum(axes, keepdims=True), layout.shards(axes))
    repeats = math.prod(shape[axis] for axis in axes if array.shape[axis] != shape[axis])
    return total * _as_float(repeats, job)


def _as_float(count: Any, job: Job) -> Array:
    # As a Python int, a count of 2**31 or more would overflow. A symbolic one has no float.
    return jnp.asarray(float(count) if isinstance(count, int) else count).astype(job.dtype)


def _one_for_zero(divisor: Array) -> Array:
    return jnp.where(divisor == 0, 1.0, divisor)
