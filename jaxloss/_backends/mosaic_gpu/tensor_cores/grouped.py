"""A divergence between two `LinearLogits`, from the divergences within groups of classes.

A kernel holds both sides' logits of one group in registers, so no logit reaches memory. What
it stores of the gradient still lacks two factors for each group, and one pass applies those.
"""

import dataclasses
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends import xla
from jaxloss._backends.head import blocks, fallback, plan
from jaxloss._backends.head.problem import problem_of
from jaxloss._backends.head.xla_engine import contract
from jaxloss._backends.mosaic_gpu.tensor_cores import paired
from jaxloss._backends.mosaic_gpu.tensor_cores.in_place import overwritten
from jaxloss._core.backend import Target
from jaxloss._core.job import Job
from jaxloss._core.numerics import padded, round_up
from jaxloss._core.operands import MATRICES, Key, Operands, Part, Wanted, axes_of, part_of
from jaxloss._core.softmax import required


def evaluate(
    side: str | None, clusters: int, job: Job, operands: Operands, wanted: Wanted, target: Target
) -> Operands:
    """One `side` may get gradients."""

    def one_layer(job: Job, operands: Operands, wanted: Wanted) -> Operands:
        chosen = plan.in_groups(problem_of(job, operands, target, stored=2 * bool(side)))
        whole = _in_whole_tiles(job, blocks.cleared(operands), chosen.width)
        block = partial(_block, clusters, side, target)
        found = fallback.in_blocks(block, chosen.walk, target, job, whole, wanted)
        return {k: v[*map(slice, operands.get(k, v).shape)] for k, v in found.items()}

    return blocks.for_each_layer(one_layer, 0, job, operands, wanted)


def _in_whole_tiles(job: Job, operands: Operands, width: int) -> Operands:
    """Pads the depth of each layer with zeros, and the classes to `width` with masked ones."""
    *examples, classes = job.shape(operands)
    if width != classes:
        mask = jnp.broadcast_to(operands.get(Key.CLASS_MASK, True), (*[1] * len(examples), classes))
        operands = operands | {Key.CLASS_MASK: mask}
    shapes = {name: list(value.shape) for name, value in operands.items()}
    for name, shape in shapes.items():
        if part_of(name) in MATRICES:
            depth = -1 if part_of(name) is Part.FEATURES else -2
            shape[depth] = round_up(shape[depth], plan.TILE)
        if (
            part_of(name) is Part.KERNEL
            or name == Key.CLASS_MASK
            or -1 in axes_of(name, operands[name])
        ):
            shape[-1] = width
    return {name: padded(value, *shapes[name]) for name, value in operands.items()}


def _block(
    clusters: int, side: str | None, target: Target, job: Job, operands: Operands, wanted: Wanted
) -> Operands:
    swept = paired.sweep(clusters, side, job, operands)
    groups = {k: v for k, v in operands.items() if not part_of(k) and k != Key.CLASS_MASK}
    groups["within"] = swept.loss.T
    for name, (peaks, rests) in swept.logits.items():
        highest = lax.pmax(peaks.max(0, keepdims=True), job.class_shards)
        groups[name] = (jnp.where(peaks == highest, 0.0, peaks - highest) + rests).T

    asked = {name: dtype for name, dtype in wanted.items() if not part_of(name)}
    asked |= dict.fromkeys([side, f"{side} within"], job.dtype) if side else {}
    joining = dataclasses.replace(job, formula=required(job.formula.of_groups))
    found = xla.evaluate(joining, groups, asked, target)
    if not side:
        return found

    scale = jnp.asarray(operands.get(Part.SCALE.of(side), 1.0), job.dtype)
    factors = paired.Parts(*(scale * found.pop(name) for name in (f"{side} within", side)))
    live = jnp.int32([len(factors.of_loss)])
    gradient = overwritten(_combined, required(swept.stored), factors, None, live)
    features, (kernel,) = (operands[part.of(side)] for part in MATRICES)
    multiply = partial(contract, job, dtype=gradient.dtype)
    if dtype := wanted.get(name := Part.FEATURES.of(side)):
        found[name] = multiply("bc,dc->bd", gradient, kernel, result=dtype)
    if dtype := wanted.get(name := Part.KERNEL.of(side)):
        found[name] = multiply("bd,bc->dc", features, gradient, result=dtype)
    return found


def _combined(stored: paired.Parts, factors: paired.Parts, _: None) -> Array:
    """A group that does not count may hold NaN."""
    return jnp.add(*(jnp.where(f == 0, 0.0, f * v) for v, f in zip(stored, factors, strict=True)))
