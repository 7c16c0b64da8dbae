"""Runs any formula on dense operands as plain `jax.numpy`, on any device."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.xla import workarounds
from jaxloss._backends.xla.rows import WholeRows, columns_of
from jaxloss._core.backend import Target
from jaxloss._core.formula import Role
from jaxloss._core.job import Job, masked, weighed
from jaxloss._core.mesh import first_index, sum_to
from jaxloss._core.negatives import MARGIN, Hidden
from jaxloss._core.numerics import poison
from jaxloss._core.operands import COTANGENT_OF, HIDING, Key, Operands, Wanted, linear_sides
from jaxloss._core.softmax import required
from jaxloss._core.sparse_labels import is_worth_listing

IMPLEMENTATION = "xla"


def unsupported(job: Job, operands: Operands, target: Target) -> str | None:
    return "it takes logits as an array" if linear_sides(operands) else None


def preferred(job: Job, operands: Operands, wanted: Wanted, target: Target) -> bool:
    return True


def evaluate(job: Job, operands: Operands, wanted: Wanted, target: Target) -> Operands:
    decode = _differentiable if target.platform is None else _decoded
    operands = _with_a_class_mask(job, operands)
    scatters = job.by_row and workarounds.scatters(job, operands, target)
    found = _by_rule(job, decode(job, operands), wanted, target, scatters)
    found = {name: found[name] for name in wanted if name in found}
    found |= {name: sum_to(found[name], operands[name]) for name in found if name in operands}

    def loss(others: Operands) -> Array:
        return _by_rule(job, _differentiable(job, operands | others), {}, Target(None))[Key.LOSS]

    # The operands that a rule leaves out have no floor and no tail to lose.
    if others := {name: operands[name].astype(job.dtype) for name in wanted if name not in found}:
        total, pull_back = jax.vjp(loss, others)
        found |= pull_back(operands[Key.COTANGENT] + jnp.zeros_like(total))[0]
    return found


def _by_rule(
    job: Job, operands: Operands, wanted: Wanted, target: Target, scatters: bool = False
) -> Operands:
    """The loss, and every gradient that the rule gives. XLA drops those that nothing reads."""
    if not job.by_row:

        def terms(part: Operands) -> Operands:
            return {Key.LOSS: weighed(job.element_terms(part), part)}

        gradient = job.element_gradient(workarounds.recomputed(job, operands, target))
        found = workarounds.fused_sums(terms, operands, job.sum_axes, target)
        return found | {job.formula.predictions: gradient}
    operands = dict(operands)
    if (margin := operands.pop(MARGIN, None)) is not None:
        is_label = columns_of(job, operands) == operands["labels"]
        operands["logits"] -= jnp.where(is_label, margin.astype(job.dtype), 0.0)
    row = WholeRows(job, operands, target, scatters)
    per_example = {name: value for name, value in operands.items() if name not in row.names}
    found, gradients = job.row_terms(row, per_example)
    found[Key.LOSS] = found[Key.LOSS].sum(job.sum_axes, keepdims=True)
    found |= row.gradients(gradients, wanted)
    if margin is not None:
        at_label = jnp.where(is_label, found["logits"], 0.0).sum(job.class_axis, keepdims=True)
        found[MARGIN] = -lax.psum(at_label, job.class_shards)
    return found


def _with_a_class_mask(job: Job, operands: Operands) -> Operands:
    if not operands.keys() & set(HIDING):
        return operands
    columns = columns_of(job, operands)
    hidden = required(Hidden.of(operands, first_index(job.shape(operands)[-1], job.class_shards)))
    mask = hidden.mask(operands.get(Key.CLASS_MASK), columns == operands.get("labels", -1))
    return {k: v for k, v in operands.items() if k not in HIDING} | {Key.CLASS_MASK: mask}


def _decoded(job: Job, operands: Operands) -> Operands:
    values = operands.get(Key.VALUES)
    if values is None or not is_worth_listing(values.shape[-1], job.shape(operands)[-1]):
        operands = job.with_dense_labels(operands)
    return {name: job.decoded(name, value) for name, value in operands.items()}


def _differentiable(job: Job, operands: Operands) -> Operands:
    """`_decoded`, at the price of some selects, in a form that autodiff gets right."""
    operands = job.with_dense_labels(operands)
    decoded = _decoded(job, operands)
    for name, value in operands.items():
        # Masking only the terms would leave 0 * NaN in a derivative, so what is masked is valid.
        masks = operands if job.in_tile(name) or not job.by_row else _per_example(operands)
        if name == Key.VALID or job.role(name) in (Role.EXAMPLE, Role.LISTED):
            decoded[name] = masked(value, masks, True if name == Key.VALID else 0)
        if decoded[name].dtype != job.dtype or name == Key.COTANGENT or name in COTANGENT_OF:
            continue
        value = decoded[name] = masked(value.astype(job.dtype), masks, 0.5)  # In every domain.
        if domain := job.domain(name):  # A label on a bound keeps its whole derivative.
            still = lax.stop_gradient(value)
            decoded[name] = domain.admit(still) + (value - still) * poison(
                domain.contains(still), still
            )
    return decoded


def _per_example(operands: Operands) -> Operands:
    return {name: value for name, value in operands.items() if name != Key.CLASS_MASK}
