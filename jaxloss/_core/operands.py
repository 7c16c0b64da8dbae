"""The arrays of a job, and their names.

They travel in a dict, because sharding, `vmap` and blocks treat them all alike, and a formula
names its own. Every other name is a `Key`, a `Part` of a layer, or in `COTANGENT_OF`, and
`Job.require_known` refuses the rest. All have the rank of the predictions, with size 1 where
they broadcast. The last axis of sparse labels and of features is their own, and a kernel is
`[..., D, C]`.
"""

import enum
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from jax import Array
from jax.core import ShapedArray

type Shape = tuple[int, ...]
type Operands = dict[str, Array]
# The dtype of each result that is asked for: the loss, a statistic, or an operand's gradient.
type Wanted = dict[str, np.dtype]


class Key(enum.StrEnum):
    """What any job may have, whatever its formula."""

    LOSS = "loss"
    # These weigh a term, mask it, make it NaN, and mask classes within an example.
    WEIGHTS = "weights"
    WHERE = "where"
    VALID = "valid"
    CLASS_MASK = "class_mask"
    # These mask some classes of each example. The label's id is looked up for the backends.
    EXCLUDE = "exclude"
    CLASS_IDS = "class_ids"
    LABEL_IDS = "label_ids"
    # It broadcasts to the loss. The gradients are the pullback of it and those of statistics.
    COTANGENT = "cotangent"
    # The parts of sparse labels.
    INDICES = "labels.indices"
    VALUES = "labels.values"
    # A block that the forward pass of the same job gave as a result.
    KEPT = "kept"


HIDING = (Key.EXCLUDE, Key.CLASS_IDS, Key.LABEL_IDS)
# The statistics that are int32, and those that have several values for each example.
INTEGERS, LISTS = ("prediction", "rank", "top_indices"), ("log_probs", "top_values", "top_indices")
COTANGENT_OF = {
    f"{name} cotangent": name
    for name in ("log_prob", "log_probs", "logsumexp", "entropy", "top_values")
}
# These have a last axis of their own.
_OWN_AXIS = ("labels.", "indices", "constant", Key.EXCLUDE, *LISTS)


class Part(enum.StrEnum):
    """A field of `LinearLogits`. The formula's operand that the layer stands for is its side.

    In a sum of layers, the later ones have their factors and scale at "side+1" and so on.
    """

    FEATURES = "features"
    KERNEL = "kernel"
    BIAS = "bias"
    SCALE = "scale"
    SOFTCAP = "softcap"
    OUTER = "outer"

    def of(self, side: str = "logits") -> str:
        return f"{side}.{self}"


MATRICES = (Part.FEATURES, Part.KERNEL)


def part_of(name: str) -> Part | None:
    side, _, field = name.partition(".")
    return Part(field) if field and side != "labels" else None


def side_of(name: str) -> str:
    return name.partition(".")[0].partition("+")[0]


def addend_name(side: str, place: int) -> str:
    return f"{side}+{place}" if place else side


def addends_of(names: Iterable[str], side: str) -> list[str]:
    """The layers that add up to one side."""
    count = sum(part_of(name) is Part.KERNEL and side_of(name) == side for name in names)
    return [addend_name(side, place) for place in range(count)]


def linear_sides(names: Iterable[str]) -> list[str]:
    """The operands that came as `LinearLogits`."""
    return sorted({side_of(name) for name in names if part_of(name) is Part.KERNEL})


def layer_parts(named: Mapping[str, Any], side: str = "logits") -> dict[str, Any]:
    """The entries that belong to one `LinearLogits`, by their `Part`."""
    return {part: named[part.of(side)] for part in Part if part.of(side) in named}


def is_quantised(kernel: Any) -> bool:
    """Every such value is exact in bfloat16."""
    return kernel.dtype.itemsize == 1 and kernel.dtype != bool


def axes_of(name: str, value: Array | ShapedArray) -> list[int | None]:
    """For each axis of an operand, the axis of the predictions that it runs along, if any."""
    axes: list[int | None] = list(range(-value.ndim, 0))
    if part_of(name) is Part.KERNEL:
        axes = [*range(1 - value.ndim, -1), None, -1]
    elif name.startswith(_OWN_AXIS) or part_of(name) is Part.FEATURES:
        axes[-1] = None
    return [None if size == 1 else axis for axis, size in zip(axes, value.shape, strict=True)]
