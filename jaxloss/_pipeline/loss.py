"""The one way from a public function to its result, and the `custom_vjp` that every loss is."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._core.formula import Formula
from jaxloss._core.job import LOSS, Job, Operands, linear_sides
from jaxloss._core.mesh import sum_to
from jaxloss._core.numerics import times
from jaxloss._pipeline import arguments, dispatch, reduction, shapes, sharding, validity
from jaxloss._pipeline.arguments import Request
from jaxloss._pipeline.forward_mode import with_forward_mode
from jaxloss._pipeline.primitives import arithmetic_of
from jaxloss._pipeline.sharding import Layout
from jaxloss._pipeline.vmap_first import vmap_first


def compute(formula: Formula, options: Mapping[str, Any], **named: Any) -> Any:
    """The loss of `formula`. A public function passes on all its arguments, as `**locals()`."""
    request, arrays = arguments.sort(formula, options, named)
    if jax.config.jax_debug_nans:
        # An invalid value gives NaN. Our message says more than JAX's, so it goes first.
        with jax.debug_nans(False):
            validity.report_when_run(_jaxloss(request, arrays)[1])
    loss, findings, is_invalid = _jaxloss(request, arrays)
    if not isinstance(is_invalid, jax.core.Tracer) and is_invalid:
        validity.report(findings)
    return loss


@partial(jax.jit, static_argnums=0)  # So that an eager call is as fused as one under `jit`.
def _jaxloss(request: Request, arrays: dict[str, Any]) -> tuple[Any, validity.Findings, Any]:
    job, operands = shapes.prepare(request, arrays)
    batch = shapes.batch_size(request, arrays)

    def on_one_device(job: Job, operands: Operands, layout: Layout) -> tuple[Array, Operands, Any]:
        normalizer = operands.pop("normalizer", None)
        operands, findings = validity.screen(job, operands, layout, request.ignore_index)
        factor = reduction.factor(request.reduction, normalizer, batch, job, operands, layout)
        operands = sharding.localise(job, operands | {"cotangent": factor}, layout)
        ruled, of_statistic = partial(_with_rule, job, layout), partial(dispatch.tangent, job)
        loss = partial(with_forward_mode, ruled, of_statistic)
        is_layer = linear_sides(operands) and not layout.ring  # `vmap` may name a ring's axis.
        return *(vmap_first(loss, job, operands) if is_layer else loss(operands)), findings

    loss, statistics, findings = sharding.on_each_shard(on_one_device, request, job, operands)
    result: Any = loss.squeeze(job.sum_axes)
    if "statistics" in dict(job.settings):
        result = result, {name: value.squeeze(job.class_axis) for name, value in statistics.items()}
    return result, findings, validity.any_invalid(findings)


def _with_rule(
    job: Job, layout: Layout, moving: Operands, fixed: Operands
) -> tuple[Array, Operands]:
    """The reduced loss and its statistics, as a `custom_vjp` in the operands that are `moving`.

    The reduction's factor travels as "cotangent": it is what a cotangent of 1 becomes.
    """
    evaluate = partial(sharding.evaluate, job, layout)
    gradients = {name: array.dtype for name, array in moving.items() if name != "cotangent"}
    early = _writes_gradients_early(job, layout, fixed | moving, gradients)
    factor_moves = "cotangent" in moving

    @arithmetic_of(job)
    def forward(moving: Operands, fixed: Operands, early: bool = early) -> tuple[tuple, tuple]:
        operands = fixed | moving
        found = evaluate(operands, job.values | gradients if early else job.values)
        total, factor = found.pop(LOSS), operands["cotangent"]
        results = times(factor, total), {name: found.pop(name) for name in job.statistics}
        return results, (found if early else operands, factor, total if factor_moves else None)

    @arithmetic_of(job)
    def backward(residuals: tuple, cotangents: tuple) -> tuple[Operands, None]:
        (saved, factor, total), cotangent = residuals, cotangents[0]
        if early:
            found = {name: _scaled(gradient, cotangent) for name, gradient in saved.items()}
        else:
            found = evaluate(saved | {"cotangent": factor * cotangent}, gradients)
        if factor_moves:
            found["cotangent"] = sum_to(cotangent * total, factor)
        return found, None

    loss = jax.custom_vjp(lambda moving, fixed: forward(moving, fixed, early=False)[0])
    loss.defvjp(lambda moving, fixed: forward(moving, fixed), backward)
    return loss(moving, fixed)


def _writes_gradients_early(
    job: Job, layout: Layout, operands: Operands, gradients: Mapping[str, Any]
) -> bool:
    """Whether the forward pass also computes the gradients, for the backward pass to scale.

    That spares a kernel a second read of the logits, and `LinearLogits` a fourth matmul. It
    takes a scalar loss. A float16 gradient would underflow before loss scaling could lift it.
    """
    is_scalar = job.result_type(LOSS, job.dtype, operands).size == 1
    # A ring adds up the gradients of all its devices, so they must share their cotangent.
    is_scalar &= not set(layout.ring) & set(layout.kept(job))
    has_range = all(jnp.finfo(dtype).nexp >= 8 for dtype in gradients.values())
    return job.formula.takes_logits and is_scalar and has_range


def _scaled(gradient: Array, cotangent: Array) -> Array:
    return (gradient.astype(cotangent.dtype) * cotangent.reshape(())).astype(gradient.dtype)
