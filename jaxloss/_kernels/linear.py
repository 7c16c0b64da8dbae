"""One chunk of the last layer's loss on Hopper's tensor cores: padding, and which kernel."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._job import Operands
from jaxloss._kernels import matmul
from jaxloss._kernels.epilogue import TILE
from jaxloss._kernels.geometry import round_up
from jaxloss._linear import chunks

_CHUNK_BYTES = 352 * 2**20
# Up to this depth, a block's registers hold a whole row of the gradient.
_MAX_FUSED_DEPTH = 256


def evaluate(operands: Operands, wanted: frozenset[str]) -> tuple[Array, Operands]:
    examples, depth = operands["features"].shape
    # A copy of the kernel's columns, their float32 slopes, and maybe the logits' slopes.
    stored = examples if wanted and depth > _MAX_FUSED_DEPTH else 0
    bytes_a_class = 6 * round_up(depth, TILE) + 2 * stored
    budget = max(_CHUNK_BYTES - 2 * operands["features"].nbytes, _CHUNK_BYTES // 2)
    return chunks.evaluate(
        _evaluate_chunk,
        operands,
        wanted,
        dtype=np.dtype(np.float32),
        max_classes=budget // bytes_a_class,
    )


def _evaluate_chunk(chunk: chunks.Chunk, wanted: frozenset[str]) -> tuple[Array, Operands]:
    (examples, depth), classes = chunk.operands["features"].shape, chunk.columns.size
    inputs = _padded(chunk)
    features, kernel = inputs["features"], inputs["kernel"]
    scale = chunk.operands.get("scale")
    found = {}
    if depth <= _MAX_FUSED_DEPTH:
        by_class = matmul.fused(inputs, by_class=True, gradient="kernel" in wanted)
        if "kernel" in wanted:
            found["kernel"] = by_class["gradient"].T
        if "features" in wanted:
            found["features"] = matmul.fused(inputs, by_class=False, gradient=True)["gradient"]
    else:
        by_class = matmul.slopes(inputs, store=bool(wanted - {"bias"}))
        if "kernel" in wanted:
            rounded = features.dtype if scale is None else jnp.float32
            slopes = by_class["slopes"]
            found["kernel"] = jnp.einsum("bd,cb->dc", features, slopes, preferred_element_type=rounded)
        if "features" in wanted:
            slopes = by_class["slopes"]
            found["features"] = jnp.einsum("cb,dc->bd", slopes, kernel, preferred_element_type=jnp.float32)

    if "kernel" in wanted:
        slope = found["kernel"][:depth, None, :classes]
        found["kernel"] = slope if scale is None else scale * slope
    if "features" in wanted:
        found["features"] = found["features"][:examples, :depth]
    found["bias"] = by_class["slope_sums"][None, :classes]
    return by_class["term_sums"].sum(), found


def _padded(chunk: chunks.Chunk) -> Operands:
    """The chunk in whole tiles. Added examples weigh 0, and added classes have a logit of -inf."""
    operands, classes = chunk.operands, chunk.columns.size

    def pad(array: Array, *multiples: int, value: float = 0) -> Array:
        widths = [(0, -n % m) for n, m in zip(array.shape, multiples, strict=True)]
        return jnp.pad(array, widths, constant_values=value)

    # Columns that another chunk counts come first, so this chunk's classes are one range.
    last = chunk.columns[0, -1]
    counted = (chunk.columns >= 0).sum(dtype=jnp.int32)
    behind = last - operands["positives"]
    positives = jnp.where((behind >= 0) & (behind < counted), classes - 1 - behind, -1)
    bias = operands.get("bias", jnp.zeros(chunk.columns.shape, jnp.float32))
    inputs = {
        "features": pad(operands["features"], matmul.BLOCK, TILE),
        "kernel": pad(operands["kernel"][:, 0], TILE, matmul.BLOCK),
        "weights": pad(operands["weights"], matmul.BLOCK),
        "bias": pad(bias[0], matmul.BLOCK, value=-jnp.inf),
        "scale": operands.get("scale", jnp.float32(1)).reshape(1),
        "positives": pad(positives.T, 1, matmul.BLOCK, value=-1),
    }
    if "pos_weight" in operands:
        inputs["pos_weight"] = pad(operands["pos_weight"][0], matmul.BLOCK)
    return inputs | {"slots": _slots(inputs["positives"], len(inputs["bias"]))}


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
