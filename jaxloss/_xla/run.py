"""Evaluates a job: its formula, the weights and masks around it, and the sum."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss import _positives
from jaxloss._autodiff import with_rule
from jaxloss._formulas.guards import moving_only_where, product
from jaxloss._formulas.row import PER_CLASS
from jaxloss._job import Job, Operands, formula_operands, scaled, weigh
from jaxloss._mesh import varying, varying_axes
from jaxloss._xla import fusion, sums
from jaxloss._xla.rows import Plan, WholeRows, plan_for

# The terms, given the moving and the fixed operands.
Rule = Callable[[Operands, Operands], Array]
# The operands from which value and gradient compute the same costly arrays.
_COSTLY = ("predictions", "targets", "positives")


def evaluate(
    job: Job, operands: Operands, wanted: frozenset[str], sees_batch: bool = False
) -> tuple[Array, Operands]:
    """`sees_batch` promises that no `vmap` will add to the operands."""
    operands = {name: job.widened(name, value) for name, value in operands.items()}
    if job.class_axis is not None:
        rule = _row_rule(job, job.class_axis, plan_for(job, operands, bool(wanted), sees_batch))
        if not wanted:
            return _total(job, rule, {}, operands), {}
        return _with_slopes(job, rule, operands, wanted)

    rule = _elementwise_rule(job)
    if not wanted:
        return _elementwise_value(job, rule, operands), {}
    value, slopes = _with_slopes(job, rule, operands, wanted)
    # A CPU writes what value and gradient share to memory. Two passes are faster.
    return _elementwise_value(job, rule, operands) if fusion.on_cpu() else value, slopes


def _elementwise_value(job: Job, rule: Rule, operands: Operands) -> Array:
    """Weights and masks that a whole row shares wait until the row is summed."""
    shape, inner = operands["predictions"].shape, _with_dense_labels(operands)
    around: Operands = {k: v for k, v in inner.items() if k in ("weights", "poison", "where")}
    axes = sorted((axis for axis in job.sum_axes if shape[axis] != 1), reverse=True)
    row_axes = list(takewhile(lambda a: all(v.shape[a] == 1 for v in around.values()), axes))
    waiting = around if row_axes else {}
    inner = {k: v for k, v in inner.items() if k not in waiting and k != "scale"}
    rows = sums.over(row_axes or axes, partial(_terms, job, rule, {}), inner)
    return scaled(sums.total(weigh(rows, waiting), axes[len(row_axes or axes) :]), operands)


def _with_slopes(
    job: Job, rule: Rule, operands: Operands, wanted: frozenset[str]
) -> tuple[Array, Operands]:
    operands = dict(operands)
    # An operand that outputs share gets a copy for each, so that each has its own slope.
    output_shape = job.output_shape(operands["predictions"].shape)
    output_axes = varying_axes(*operands.values())
    if job.class_axis is not None:
        output_axes -= frozenset(job.class_shards)
    moving = {}
    for name in wanted:
        value = operands.pop(name)
        value = jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, output_shape))
        moving[name] = varying(value, output_axes)
    total, pull_back = jax.vjp(lambda moving: _total(job, rule, moving, operands), moving)
    return total, pull_back(jnp.ones_like(total))[0]


def _total(job: Job, rule: Rule, moving: Operands, fixed: Operands) -> Array:
    axes = [axis for axis in job.sum_axes if axis != job.class_axis]
    return scaled(sums.total(_terms(job, rule, moving, fixed), axes), fixed | moving, product)


def _terms(job: Job, rule: Rule, moving: Operands, fixed: Operands) -> Array:
    operands = fixed | moving
    if "where" in operands:
        # Masking the terms alone would leave 0 * NaN in the gradients.
        for name, value in operands.items():
            if value.dtype == job.dtype and name != "scale":
                keep = fusion.for_each_element(operands["where"], value)
                operands[name] = moving_only_where(keep, value)

    inputs = formula_operands(operands) | {k: v for k, v in operands.items() if k == "positives"}
    terms = rule({name: inputs.pop(name) for name in moving if name in inputs}, inputs)
    return weigh(terms, operands, product)


def _elementwise_rule(job: Job) -> Rule:
    def gradients(operands: Operands, cotangent: Array) -> Operands:
        operands = _afresh(operands, (*_COSTLY, "labels") if fusion.on_cpu() else _COSTLY)
        return {"predictions": cotangent * job.formula(**_with_dense_labels(operands))[1]}

    return with_rule(lambda operands: job.formula(**_with_dense_labels(operands))[0], gradients)


def _with_dense_labels(operands: Operands) -> Operands:
    """XLA fuses these labels into the loss, and never builds them."""
    if "positives" not in operands:
        return operands
    operands, predictions = dict(operands), operands["predictions"]
    labels = _positives.dense(operands.pop("positives"), predictions.shape)
    # As booleans they have two users, and a CPU would write them to memory.
    return operands | {"labels": labels.astype(predictions.dtype) if fusion.on_cpu() else labels}


def _row_rule(job: Job, axis: int, plan: Plan) -> Rule:
    def apply(operands: Operands) -> tuple:
        row = WholeRows(operands, axis, job.class_shards, plan)
        per_row = {name: value for name, value in operands.items() if name not in PER_CLASS}
        return *job.formula(row, **per_row), row.tile

    def gradients(operands: Operands, cotangent: Array) -> Operands:
        _, slopes, tile = apply(_afresh(operands) if plan == Plan.ONE_LAUNCH else operands)
        if plan == Plan.PASSES:
            tile = _afresh(tile)
        elif plan == Plan.REUSE:
            tile = _afresh(tile, ["labels"])
        return {name: slope(tile) for name, slope in slopes(cotangent).items()}

    return with_rule(lambda operands: apply(operands)[0], gradients)


def _afresh(operands: Operands, names: Sequence[str] = _COSTLY) -> Operands:
    """The same operands, from which XLA computes anew what it would else read from memory."""
    names = [name for name in names if name in operands and operands[name].dtype != jnp.bool_]
    return operands | {name: fusion.disguised(operands[name]) for name in names}
