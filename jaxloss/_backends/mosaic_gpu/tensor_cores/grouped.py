"""A divergence between two `LinearLogits`, from the divergences within groups of classes.

A kernel holds both sides' logits of one group in registers, so no logit reaches memory. What
it stores of the gradient still lacks two factors for each group, and one pass applies those.
"""

import dataclasses
from functools import partial

import jax.numpy as jnp
from jax import lax

from jaxloss._backends import xla
from jaxloss._backends.chunked import walk
from jaxloss._backends.chunked.plain_matmuls import contract
from jaxloss._backends.mosaic_gpu.tensor_cores import paired
from jaxloss._core.backend import Target
from jaxloss._core.job import LOSS, Job, Operands, Wanted, linear_sides
from jaxloss._core.numerics import round_up


def evaluate(
    moving: str | None,
    clusters: int,
    budget: int,
    target: Target,
    job: Job,
    operands: Operands,
    wanted: Wanted,
) -> Operands:
    """One side may be `moving`, and get gradients. A block may allocate `budget` bytes."""
    block = partial(_block, clusters, moving, target)

    def flat(job: Job, operands: Operands, wanted: Wanted) -> Operands:
        width = round_up(job.shape(operands)[-1], paired.GROUP)
        whole = walk.whole_tiles(job, walk.cleared(operands), paired.TILE, width)
        most = int(budget / (width * (4.2 if moving else 0.4)))  # With what each group keeps.
        found = walk.over_examples(block, most, paired.EXAMPLES, True, job, whole, wanted)
        return found | {
            k: found[k][tuple(map(slice, operands[k].shape))] for k in found if k in operands
        }

    return walk.flattened(partial(walk.at_least_two, flat), 0, job, operands, wanted)


def _block(
    clusters: int,
    moving: str | None,
    target: Target,
    job: Job,
    operands: Operands,
    wanted: Wanted,
    _: Operands,
) -> Operands:
    swept = paired.sweep(clusters, moving, job, operands)
    groups = {k: v for k, v in operands.items() if "." not in k and k != "class_mask"}
    groups["within"] = swept[LOSS].T
    for side in linear_sides(operands):
        peaks = swept[f"{side} peak"]
        highest = lax.pmax(peaks.max(0, keepdims=True), job.class_shards)
        groups[side] = (jnp.where(peaks == highest, 0.0, peaks - highest) + swept[f"{side} rest"]).T

    asked = {name: dtype for name, dtype in wanted.items() if "." not in name}
    asked |= dict.fromkeys([moving, f"{moving} within"], job.dtype) if moving else {}
    assert job.formula.of_groups is not None
    joining = dataclasses.replace(job, formula=job.formula.of_groups)
    found = xla.evaluate(joining, groups, asked, target)
    if not moving:
        return found

    scale = jnp.asarray(operands.get(f"{moving}.scale", 1.0), job.dtype)
    names = {"gradient": f"{moving} within", "slopes": moving}
    gradient = paired.combined(swept, {k: (scale * found.pop(v)).T for k, v in names.items()})
    features, (kernel,) = operands[f"{moving}.features"], operands[f"{moving}.kernel"]
    multiply = partial(contract, job, dtype=gradient.dtype)
    if dtype := wanted.get(name := f"{moving}.features"):
        found[name] = multiply("bc,dc->bd", gradient, kernel, result=dtype)
    if dtype := wanted.get(name := f"{moving}.kernel"):
        found[name] = multiply("bd,bc->dc", features, gradient, result=dtype)[None]
    return found
