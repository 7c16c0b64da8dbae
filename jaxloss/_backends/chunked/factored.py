"""`LinearLogits` with no pass over the logits besides the three matmuls.

The first matmul's epilogue stores the logits' gradient up to a factor for each example. That
factor holds the normaliser, the weight and the cotangent, and touches only small arrays.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxloss._backends.chunked import factored_block, walk
from jaxloss._backends.chunked.epilogue import Matmuls
from jaxloss._backends.chunked.factored_block import SMOOTHING
from jaxloss._core.backend import Target
from jaxloss._core.formula import class_weights_of, one_label_rule
from jaxloss._core.job import INDICES, LOSS, Job, Operands, Wanted, axes_of, linear_sides
from jaxloss._core.mesh import sum_to
from jaxloss._core.numerics import round_up

_LAYER = ("logits.features", "logits.kernel", "logits.bias", "logits.scale")
_MAX_EXAMPLES = 2**15


def unsupported(job: Job, operands: Operands) -> str | None:
    has_indices = job.formula.rule is one_label_rule or (INDICES in operands and not job.by_row)
    if not has_indices or linear_sides(operands) != ["logits"]:
        return "labels other than class indices or Positives"
    if any({-1} < set(axes_of(k, v)) - {None} for k, v in operands.items() if k not in _LAYER):
        return "an array with a value for each logit"
    if job.by_row and {"label_smoothing", "logits.softcap"} <= operands.keys():
        return "label_smoothing together with softcap"
    if job.class_shards and job.shape(operands)[-1] == 1:
        return "a single class on each device"
    return None


def written(operands: Operands, wanted: Wanted) -> Wanted:
    """Those of the results that `evaluate` can give."""
    has_weights = "weights" in operands and operands["weights"].shape[-1] == 1
    gradients = (*_LAYER, "weights") if has_weights else _LAYER
    return {k: dtype for k, dtype in wanted.items() if k not in operands or k in gradients}


def evaluate(
    matmuls: Matmuls, budget: int, target: Target, job: Job, operands: Operands, wanted: Wanted
) -> Operands:
    """`budget` is the bytes that a block may allocate."""
    depth = operands["logits.features"].shape[-1]
    per_logit = matmuls.stored_bytes(any(name in wanted for name in _LAYER))

    def flat(job: Job, operands: Operands, wanted: Wanted) -> Operands:
        examples = round_up(min(job.shape(operands)[0], _MAX_EXAMPLES), matmuls.unit(depth))
        most = int(budget / (per_logit * examples))
        if most < job.shape(operands)[1] or "logits.kernel" not in wanted:
            # Beside its logits, a class has a copy of its column and that column's gradient.
            # For all classes at once, those take the place of the gradient's float32 sum.
            most = int(budget / (per_logit * examples + 8 * depth))
        return walk.over_classes(
            partial(_some_classes, matmuls, budget, per_logit), most, target, job, operands, wanted
        )

    return walk.flattened(partial(walk.at_least_two, flat), 0, job, operands, wanted)


def _some_classes(
    matmuls: Matmuls, budget: int, per_logit: float, job: Job, operands: Operands, wanted: Wanted
) -> Operands:
    """Pads the layer to whole tiles, and adds what the blocks leave out of the gradients."""
    features, classes = operands["logits.features"], job.shape(operands)[-1]
    depth = round_up(features.shape[1], matmuls.depth_unit)
    width = round_up(classes, matmuls.class_unit(depth, classes, wanted))
    whole = walk.whole_tiles(job, operands, matmuls.depth_unit, width)

    asked = {name: dtype for name, dtype in wanted.items() if name != "logits.scale"}
    if "logits.scale" in operands and wanted.keys() & {"logits.features", "logits.scale"}:
        asked["logits.features"] = job.dtype
    if smooths := job.by_row and "label_smoothing" in operands and asked.keys() & set(_LAYER):
        whole[SMOOTHING] = jnp.zeros_like(features[:, :1], job.dtype)
        asked |= dict.fromkeys([*(k for k in asked if k in _LAYER), SMOOTHING], job.dtype)

    matrix = matmuls.matrix(operands["logits.kernel"][0], depth, width)
    most = _block_size(matmuls, budget, per_logit * width, matrix, operands, asked)
    block = partial(factored_block.evaluate, matmuls, matrix, classes)
    stops = not matmuls.skips_examples
    found = walk.over_examples(block, most, matmuls.unit(depth), stops, job, whole, asked)

    found |= {k: found[k][tuple(map(slice, operands[k].shape))] for k in found if k in _LAYER}
    features = features.astype(job.dtype)
    scale = operands["logits.scale"].astype(job.dtype) if "logits.scale" in operands else 1.0
    if smooths:
        found = _smoothed(found, found.pop(SMOOTHING), scale * features, job, operands)
    if "logits.scale" in operands and "logits.features" in found:
        found["logits.scale"] = (found["logits.features"] * features).sum(keepdims=True)
        found["logits.features"] *= scale
    return {name: found[name] for name in wanted}


def _block_size(
    matmuls: Matmuls, budget: int, each: float, matrix: Array, operands: Operands, asked: Wanted
) -> int:
    """The most examples for a block, if `each` takes that many bytes."""
    features, kernel = operands["logits.features"], operands["logits.kernel"]
    gradient, is_shared = asked.get("logits.kernel"), False
    if gradient is not None and matmuls.skips_examples:
        # A single block needs no float32 sum of the kernel's gradient, and can use that room.
        room = budget + (4 - gradient.itemsize) * kernel.size
        examples = round_up(len(features), matmuls.unit(features.shape[1]))
        if examples <= min(room / each, _MAX_EXAMPLES):
            return examples
        # XLA unrolls two blocks, and may then keep the matrix for a separate pass for the value:
        # 1.4× the memory at 8192×1024×151936.
        is_shared = LOSS not in asked and examples <= 2 * budget / each
    # Otherwise the matrix can lie where the kernel's gradient will.
    if gradient is None or matrix.size > kernel.size or is_shared:
        budget -= min(matrix.nbytes, budget * 3 // 4)
    return min(int(budget / each), _MAX_EXAMPLES)


def _smoothed(
    found: Operands, shares: Array, features: Array, job: Job, operands: Operands
) -> Operands:
    """Smoothing takes `shares * class weights` off the logits' gradient: a matrix of rank 1."""
    kernel = operands["logits.kernel"].astype(job.dtype)
    tile = {
        k: job.decoded(k, v) for k, v in operands.items() if k in ("class_weights", "class_mask")
    }
    # Without smoothing, an infinite weight on a class that never occurs is harmless.
    spread = jnp.where((shares != 0).any(), class_weights_of(tile | {"logits": kernel[:, 0]}), 0.0)
    corrections = {
        "logits.features": shares * (kernel * spread[:, None]).sum(2),
        "logits.kernel": (shares * features).sum(0)[None, :, None] * spread[:, None],
        "logits.bias": shares.sum() * spread,
    }
    return found | {k: found[k] - sum_to(v, found[k]) for k, v in corrections.items() if k in found}
