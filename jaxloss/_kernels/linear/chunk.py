"""One chunk of the last layer's loss on Hopper's tensor cores: padding, and which kernel."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._job import Operands
from jaxloss._kernels.geometry import round_up
from jaxloss._kernels.linear import narrow, wide
from jaxloss._kernels.linear.tiles import BLOCK, TILE
from jaxloss._linear import chunks

_CHUNK_BYTES = 440 * 2**20


def evaluate(operands: Operands, wanted: frozenset[str]) -> tuple[Array, Operands]:
    examples, depth = operands["features"].shape
    # A copy of the kernel's columns, their float32 slopes, and the logits' slopes or
    # just the table of `_slots`.
    stored = examples if wanted and depth > narrow.MAX_DEPTH else examples // 512
    bytes_a_class = 6 * round_up(depth, TILE) + 2 * stored
    budget = max(_CHUNK_BYTES - 3 * operands["features"].nbytes, _CHUNK_BYTES // 3)
    # Sorting brings repeats together, and narrows the range of slots that a tile must visit.
    positives = jnp.sort(operands["positives"], axis=1)
    repeated = positives == jnp.pad(positives[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
    # Poison goes into the features, because one weight for all examples is the faster.
    features = operands["features"] * jnp.asarray(operands.get("poison", 1), jnp.bfloat16)
    return chunks.evaluate(
        _evaluate_chunk,
        operands | {"features": features, "positives": jnp.where(repeated, -1, positives)},
        wanted,
        dtype=np.dtype(np.float32),
        max_classes=budget // bytes_a_class,
    )


def _evaluate_chunk(chunk: chunks.Chunk, wanted: frozenset[str]) -> tuple[Array, Operands]:
    (examples, depth), classes = chunk.operands["features"].shape, chunk.columns.size
    inputs = _padded(chunk)
    evaluate_padded = _narrow if depth <= narrow.MAX_DEPTH else _wide
    found = evaluate_padded(inputs, wanted)
    if "kernel" in wanted:
        slope = found["kernel"][:depth, None, :classes]
        found["kernel"] = inputs["scale"][0] * slope if "scale" in inputs else slope
    if "features" in wanted:
        found["features"] = found["features"][:examples, :depth]
    if "bias" in wanted:
        found["bias"] = found["slope_sums"][None, :classes]
    return found["term_sums"].sum(), found


def _narrow(inputs: Operands, wanted: frozenset[str]) -> Operands:
    # These kernels are short of instructions, so weights stay outside wherever they can.
    weights = inputs["weights"]
    unweighted = {name: value for name, value in inputs.items() if name != "weights"}
    if weights.size == 1:
        found = narrow.sweep(unweighted, by_class=True, wanted=wanted)
        found = {name: weights[0] * value for name, value in found.items()}
    else:
        found = narrow.sweep(inputs, by_class=True, wanted=wanted)
    if "kernel" in wanted:
        found["kernel"] = found["gradient"].T
    if "features" in wanted:
        by_example = narrow.sweep(unweighted, by_class=False, wanted=wanted)
        found["features"] = weights[:, None] * by_example["gradient"]
    return found


def _wide(inputs: Operands, wanted: frozenset[str]) -> Operands:
    found = wide.slopes(inputs, wanted)
    if "kernel" in wanted:
        # Rounded once: by the matmul, or after the scale is applied.
        dtype = jnp.float32 if "scale" in inputs else jnp.bfloat16
        factors = inputs["features"], found["slopes"]
        found["kernel"] = jnp.einsum("bd,cb->dc", *factors, preferred_element_type=dtype)
    if "features" in wanted:
        factors = found["slopes"], inputs["kernel"]
        found["features"] = jnp.einsum("cb,dc->bd", *factors, preferred_element_type=jnp.float32)
    return found


def _padded(chunk: chunks.Chunk) -> Operands:
    """The chunk in whole tiles. Added examples weigh 0, and added classes have a logit of -inf."""
    operands, classes = chunk.operands, chunk.columns.size
    examples = len(operands["features"])

    def pad(array: Array, *multiples: int, value: float = 0) -> Array:
        widths = [(0, -n % m) for n, m in zip(array.shape, multiples, strict=True)]
        return jnp.pad(array, widths, constant_values=value)

    # Columns that another chunk counts come first, so this chunk's classes are one range.
    last = chunk.columns[0, -1]
    counted = (chunk.columns >= 0).sum(dtype=jnp.int32)
    behind = last - operands["positives"]
    positives = jnp.where((behind >= 0) & (behind < counted), classes - 1 - behind, -1)
    inputs = {
        "features": pad(operands["features"], BLOCK, TILE),
        "kernel": pad(operands["kernel"][:, 0], TILE, BLOCK),
        "weights": operands["weights"],
        "positives": pad(positives.T, 1, BLOCK, value=-1),
    }
    if operands["weights"].size > 1 or examples % BLOCK:
        inputs["weights"] = pad(jnp.broadcast_to(operands["weights"], examples), BLOCK)
    if "bias" in operands or classes % BLOCK:
        bias = operands.get("bias", jnp.zeros((1, classes), jnp.float32))
        inputs["bias"] = pad(bias[0], BLOCK, value=-jnp.inf)
    if "scale" in operands:
        inputs["scale"] = operands["scale"].reshape(1)
    if "pos_weight" in operands:
        inputs["pos_weight"] = pad(operands["pos_weight"][0], BLOCK)
    return inputs | {"slots": _slots(inputs["positives"], inputs["kernel"].shape[1])}


def _slots(positives: Array, classes: int) -> Array:
    """For each tile of logits, the range of slots `k` in which some example has a positive.

    Stored as `(-first, stop)`, so that one scatter of maxima finds both.
    """
    count, examples = positives.shape
    slot, example = jnp.indices(positives.shape, jnp.int32)
    empty = jnp.array([-count, 0], jnp.int32)
    table = jnp.broadcast_to(empty, (examples // TILE, classes // TILE, 2))
    tile = jnp.where(positives < 0, classes, positives) // TILE
    return table.at[example // TILE, tile].max(jnp.stack([-slot, slot + 1], -1), mode="drop")
