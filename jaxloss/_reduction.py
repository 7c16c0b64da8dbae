"""What each reduction divides by."""

import math
from typing import Any, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._inputs import arrays
from jaxloss._types import Reduction
from jaxloss._xla import sums

REDUCTIONS = get_args(Reduction)


def scale(
    reduction: str,
    normalizer: Any,
    *,
    batch: int,
    terms: arrays.Shape,
    axes: tuple[int, ...],
    keep: Array | None,
    dtype: np.dtype,
) -> Array | None:
    """1 over the divisor, with the rank of `terms`, or None where nothing is divided.

    It is known before the loss is, so a kernel can fold it into the gradient it writes.
    """
    if normalizer is not None:
        if reduction != "sum":
            raise ValueError(f"normalizer needs reduction='sum', but reduction is {reduction!r}.")
        factor = _inverse_or_zero(arrays.scalar("normalizer", normalizer).astype(dtype))
    elif reduction == "batchmean":
        factor = 1 / _count(batch, dtype)
    elif reduction == "mean":
        count = math.prod(terms[axis] for axis in axes)
        if keep is None or count == 0:
            factor = 1 / _count(count, dtype)  # Over no terms this makes 0 * inf: NaN.
        else:
            repeats = math.prod(terms[axis] for axis in axes if keep.shape[axis] == 1)
            kept = sums.over(axes, lambda part: part["keep"].astype(dtype), {"keep": keep})
            factor = _inverse_or_zero(kept * _count(repeats, dtype))
    else:
        return None
    return arrays.with_rank(factor, len(terms))


def _count(count: Any, dtype: np.dtype) -> Array:
    # As a Python int, a count of 2**31 or more would overflow; a symbolic one has no float.
    return jnp.asarray(float(count) if isinstance(count, int) else count).astype(dtype)


def _inverse_or_zero(divisor: Array) -> Array:
    return jnp.where(divisor == 0, 0.0, 1 / jnp.where(divisor == 0, 1.0, divisor))
