"""The one way from a public function to its result, and the `custom_vjp` that every loss is."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.interpreters import ad

from jaxloss._backends import head
from jaxloss._core.formula import Formula
from jaxloss._core.job import COTANGENT_OF, KEPT, LOSS, Job, Operands, Wanted, linear_sides
from jaxloss._core.mesh import sum_to
from jaxloss._core.numerics import times
from jaxloss._pipeline import arguments, reduction, shapes, sharding, validity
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
        loss = partial(with_forward_mode, partial(_with_rule, job, layout))
        is_layer = linear_sides(operands) and not layout.ring  # `vmap` may name a ring's axis.
        values = vmap_first(loss, job, operands) if is_layer else loss(operands)
        return values[LOSS], {name: values[name] for name in job.statistics}, findings

    loss, statistics, findings = sharding.on_each_shard(on_one_device, request, job, operands)
    result: Any = loss.squeeze(job.sum_axes)
    if "statistics" in dict(job.settings):
        lists = {"log_probs"}
        result = (
            result,
            {k: v if k in lists else v.squeeze(job.class_axis) for k, v in statistics.items()},
        )
    return result, findings, validity.any_invalid(findings)


def _with_rule(job: Job, layout: Layout, varied: Operands, fixed: Operands) -> Operands:
    """The reduced loss and its statistics, as one `custom_vjp` in the operands that are `varied`.

    The reduction's factor travels as "cotangent": it is what a cotangent of 1 becomes.
    """
    gradients = {name: array.dtype for name, array in varied.items() if name != "cotangent"}
    is_scalar = _is_scalar(job, layout, fixed | varied)
    early, varies_factor = is_scalar and _can_write_early(job, gradients), "cotangent" in varied
    job = job if is_scalar else head.keeping(job, fixed | varied, gradients)
    evaluate = partial(sharding.evaluate, job, layout)

    def values(operands: Operands, more: Wanted) -> tuple[Operands, Array, Operands]:
        found = evaluate(operands, job.values | more)
        results = {name: found.pop(name) for name in job.values}
        return results | {LOSS: times(operands["cotangent"], results[LOSS])}, results[LOSS], found

    @arithmetic_of(job)
    def forward(*arguments: Any) -> tuple[Operands, tuple]:
        varied, fixed = custom_vjp_primal_tree_values(arguments)
        operands, more = fixed | varied, {KEPT: np.dtype(np.uint16)} if job.kept else {}
        results, total, found = values(operands, gradients if early else more)
        # Only a statistic's cotangent can ask more of the backward pass than to scale.
        saved = {"cotangent": operands["cotangent"]} if early and not job.statistics else operands
        return results, (saved, found, total if varies_factor else None)

    @arithmetic_of(job)
    def backward(residuals: tuple, cotangents: dict[str, Any]) -> tuple[Operands, None]:
        (operands, found, total), of_loss = residuals, cotangents[LOSS]
        given = {k: cotangents[v] for k, v in COTANGENT_OF.items() if v in cotangents}
        given = {k: v for k, v in given.items() if not isinstance(v, SymbolicZero)}
        factor = operands["cotangent"]
        if isinstance(of_loss, SymbolicZero):
            of_loss = ad.zeros_like_aval(of_loss.aval)
        if early and not given:
            found = {name: _scaled(gradient, of_loss) for name, gradient in found.items()}
        else:
            given |= {"cotangent": factor * of_loss} | ({} if early else found)
            found = evaluate(operands | given, gradients)
        return found | (
            {"cotangent": sum_to(of_loss * total, factor)} if varies_factor else {}
        ), None

    loss = jax.custom_vjp(arithmetic_of(job)(lambda varied, fixed: values(fixed | varied, {})[0]))
    loss.defvjp(forward, backward, symbolic_zeros=True)
    return loss(varied, fixed)


def _is_scalar(job: Job, layout: Layout, operands: Operands) -> bool:
    """A ring adds up the gradients of all its devices, so they must share their cotangent."""
    is_shared = not set(layout.ring) & set(layout.kept(job))
    return is_shared and job.result_type(LOSS, job.dtype, operands).size == 1


def _can_write_early(job: Job, gradients: Wanted) -> bool:
    """Whether a scalar loss's forward pass also computes the gradients, for the other to scale.

    That spares a kernel a second read of the logits, and `LinearLogits` a fourth matmul. A
    float16 gradient would underflow before loss scaling could lift it.
    """
    return job.formula.takes_logits and all(jnp.finfo(d).nexp >= 8 for d in gradients.values())


def _scaled(gradient: Array, cotangent: Array) -> Array:
    return (gradient.astype(cotangent.dtype) * cotangent.reshape(())).astype(gradient.dtype)
