"""Shapes and dtypes of array arguments. Nothing here broadcasts silently."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._positives import Positives

Shape = tuple[int, ...]


def real(name: str, value: Any) -> Array:
    if value is None or isinstance(value, Positives):
        got = "None" if value is None else "Positives, which only the sigmoid losses take as labels"
        raise TypeError(f"{name} must be an array, but got {got}.")
    array = jnp.asarray(value)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real, but has dtype {array.dtype}.")
    return array


def predictions(name: str, value: Any) -> Array:
    array = real(name, value)
    if array.dtype == jnp.bool_:
        raise TypeError(
            f"{name} must be floating-point, but has dtype bool. The predictions come first."
        )
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(array.dtype)  # A Python float settles on JAX's default width.
    return array.astype(float)


def indices(name: str, value: Any, hint: str) -> Array:
    array = real(name, value)
    if jnp.issubdtype(array.dtype, jnp.floating) and array.size:
        raise TypeError(f"{name} must be integers, but has dtype {array.dtype}. {hint}")
    if array.itemsize >= 4 and array.dtype != jnp.int32 and array.size:
        # Saturate: an index that wrapped could land on a valid class.
        limits = jnp.iinfo(jnp.int32)
        array = jnp.clip(array, max(limits.min, jnp.iinfo(array.dtype).min), limits.max)
    return array.astype(jnp.int32)


def mask(value: Any) -> Array:
    array = real("where", value)
    if array.dtype != jnp.bool_:
        raise TypeError(
            f"where must be boolean, but has dtype {array.dtype}. "
            "Pass where=(mask != 0), or use weights= to scale the terms."
        )
    return array


def arithmetic_dtype(arrays: Iterable[Array]) -> np.dtype:
    """float32, or float64 if an array is. A Python scalar has no say."""
    wide = any(a.dtype == jnp.float64 and not jax.typeof(a).weak_type for a in arrays)
    return np.dtype(np.float64 if wide else np.float32)


def narrowed(array: Array, dtype: np.dtype) -> Array:
    return array.astype(dtype) if array.itemsize > dtype.itemsize else array


def with_rank(array: Array, rank: int) -> Array:
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def same_shape(name: str, value: Any, shape: Shape, hint: str = "") -> Array:
    array = real(name, value)
    if array.shape != shape:
        raise ValueError(
            f"{name} must have the predictions' shape {shape}, but has shape {array.shape}. "
            f"{hint}".strip()
        )
    return array


def per_term(name: str, array: Array, shape: Shape) -> Array:
    """A scalar, or an array of the terms' rank whose size-1 axes broadcast."""
    if 0 < array.ndim < len(shape):
        raise ValueError(
            f"{name} has shape {array.shape}, which is ambiguous for terms of shape {shape}. "
            f"Give it their rank: {name}[:, None] for one value a row, "
            f"{name}[None, :] for one a column."
        )
    fits = array.ndim in (0, len(shape)) and all(
        n in (1, full) for n, full in zip(array.shape, shape, strict=False)
    )
    if not fits:
        raise ValueError(
            f"{name} must be a scalar or broadcast to the terms' shape {shape}, "
            f"but has shape {array.shape}."
        )
    return with_rank(array, len(shape))


def scalar(name: str, value: Any) -> Array:
    array = real(name, value)
    if array.size != 1:
        raise ValueError(f"{name} must be a scalar, but has shape {array.shape}.")
    return array.reshape(())


def scalar_or_per_class(name: str, value: Any, shape: Shape) -> Array:
    array = real(name, value)
    one_a_class = array.shape[-1:] == shape[-1:] and math.prod(array.shape[:-1]) == 1
    if array.ndim > max(len(shape), 1) or not (array.size == 1 or one_a_class):
        raise ValueError(
            f"{name} must be a scalar or have one value for each class, shape {shape[-1:]}, "
            f"but has shape {array.shape}."
        )
    return with_rank(array, len(shape)) if shape else array.reshape(())


def positives(labels: Positives, rows: Shape) -> Array:
    array = indices("Positives.indices", labels.indices, "Pass dense labels without Positives.")
    if array.shape[:-1] != rows or array.ndim == 0 or jnp.result_type(labels.indices) == jnp.bool_:
        expected = ", ".join([*map(str, rows), "K"])
        raise ValueError(
            f"Positives.indices must be integers of shape ({expected}), but is "
            f"{jnp.result_type(labels.indices)} of shape {array.shape}. "
            "For one positive a row, pass indices[..., None]."
        )
    return array


def axes(axis: Any, rank: int) -> tuple[int, ...]:
    """`axis` as distinct axes counted from the end, in the order given. None is all."""
    if axis is None:
        return tuple(range(-rank, 0))
    try:
        given = [operator.index(a) for a in (axis if isinstance(axis, tuple) else (axis,))]
    except TypeError:
        raise TypeError(f"axis must be an int, a tuple of ints or None, but is {axis!r}.") from None
    if any(not -rank <= a < rank for a in given):
        raise ValueError(f"axis {axis} is out of range for predictions of rank {rank}.")
    found = tuple(a % rank - rank for a in given)
    if len(set(found)) < len(found):
        raise ValueError(f"axis {axis} names an axis twice.")
    return found
