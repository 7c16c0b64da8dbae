"""How arrays and indices line up with logits that have no array of their own."""

import enum
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._core.operands import Part, Shape

WAY_OUT = "Their materialize() builds the array."


class Varies(enum.Enum):
    NOT = "a scalar"
    BY_CLASS = "[C], with one value for each class"
    BY_EXAMPLE = "[..., 1], with one value for each example"


# How each part beside the two factors may vary, if at all.
SMALL_PARTS = {
    Part.BIAS: (Varies.BY_CLASS,),
    Part.SCALE: (Varies.BY_CLASS, Varies.BY_EXAMPLE),
    Part.SOFTCAP: (Varies.NOT,),
    Part.OUTER: (Varies.BY_EXAMPLE,),
}


def variation(small: Shape, shape: Shape) -> Varies | None:
    """How an array of shape `small` broadcasts to the logits' `shape`, if in one of these ways."""
    pairs = zip(reversed(small), reversed(shape), strict=False)
    if len(small) > len(shape) or any(size not in (1, full) for size, full in pairs):
        return None
    if math.prod(small[:-1]) == 1:
        return Varies.NOT if math.prod(small) == 1 else Varies.BY_CLASS
    return Varies.BY_EXAMPLE if small[-1] == 1 else None


def require_variation(
    name: str, array: Array, shape: Shape, error: type[Exception], *ways: Varies
) -> Varies:
    """A scalar always passes. Without `ways`, so does either other way."""
    allowed = dict.fromkeys([Varies.NOT, *(ways or Varies)])
    varies = Varies.NOT if array.size == 1 else variation(array.shape, shape)
    if varies is None or varies not in allowed or jnp.iscomplexobj(array):
        raise error(
            f"{name} must be {', or '.join(way.value for way in allowed)}, for LinearLogits of "
            f"shape {shape}, but is {array.dtype} of shape {array.shape}."
        )
    return varies


def split_index(key: Any, rank: int) -> tuple[tuple[Any, ...], slice]:
    """An index of the examples, and a slice of the classes."""

    def axes_taken(item: Any) -> int:
        if item is None or item is Ellipsis:
            return 0
        array = item if isinstance(item, Array) else np.asarray(item)
        return array.ndim if array.dtype == bool else 1

    items = key if isinstance(key, tuple) else (key,)
    spare = rank - sum(map(axes_taken, items))
    if spare < 0:
        raise IndexError(f"Too many indices for LinearLogits of rank {rank}.")
    place = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
    after = items[place + 1 :]
    # Even an empty ellipsis parts two index arrays.
    between: list[Any] = [slice(None)] * spare + [...] * bool(after)
    *of_examples, of_classes = [*items[:place], *between, *after]
    if not isinstance(of_classes, slice):
        raise TypeError(
            "The classes of LinearLogits must stay the last axis, and take only a slice. "
            f"jaxloss.log_probs reads single classes. {WAY_OUT}"
        )
    return tuple(of_examples), of_classes
