"""Arrays inside `shard_map`, where each device holds its own part."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# The mesh axes that one axis of an array is split over.
type Shards = tuple[str, ...]

_RUN = 1024  # So many float32 numbers can be added one by one.


def as_shards(names: Any) -> Shards:
    return () if names is None else tuple(names) if isinstance(names, tuple | list) else (names,)


def not_split_error(axis_name: Any, arrays: str, axis: str) -> ValueError:
    return ValueError(
        f"axis_name is {axis_name!r}, but {arrays} are not split over it. Call this inside "
        f"jax.shard_map, with check_vma on and {axis} split over that name."
    )


def varying_axes(*arrays: Array) -> frozenset[str]:
    """The manual mesh axes along which any of `arrays` differs between devices."""
    return frozenset().union(*(jax.typeof(a).manual_axis_type.varying for a in arrays))


def varying(array: Array, axes: frozenset[str]) -> Array:
    missing = axes - varying_axes(array)
    return lax.pcast(array, tuple(sorted(missing)), to="varying") if missing else array


def whole_size(size: int, shards: Shards) -> int:
    return size * lax.axis_size(shards) if shards else size


def first_index(size: int, shards: Shards) -> Array:
    """Where this device's `size` entries start in the whole axis."""
    return lax.axis_index(shards) * size if shards else jnp.int32(0)


def sum_over(array: Array, shards: Shards) -> Array:
    """`lax.psum`, for an array that may be the same along only some of `shards`."""
    split = tuple(name for name in shards if name in varying_axes(array))
    return lax.psum(array, split) * whole_size(1, tuple(n for n in shards if n not in split))


def sum_to(array: Array, like: Array) -> Array:
    """Undoes the broadcast of `like`, over array axes and over mesh axes."""
    array = jnp.broadcast_to(array, jnp.broadcast_shapes(array.shape, like.shape))
    axes = [axis for axis, size in enumerate(like.shape) if size != array.shape[axis]]
    split = varying_axes(array) - varying_axes(like)
    return lax.psum(array.sum(axes, keepdims=True), tuple(sorted(split)))


def pick(array: Array, index: Array, axis: int, shards: Shards) -> Array:
    """`array` at one class for each example. An index out of range reads the nearest class."""
    width = array.shape[axis]
    index = jnp.clip(index, 0, whole_size(width, shards) - 1) - first_index(width, shards)
    found = _take(array, index, axis)
    if not shards:
        return found
    own = jnp.where((index >= 0) & (index < width), found, jnp.zeros_like(found))
    return lax.psum(own, shards).astype(array.dtype)


def pick_each(array: Array, indices: Array, shards: Shards) -> Array:
    """`pick` from the last axis, for several indices of each example."""
    return pick(array[..., None, :], indices[..., None], -1, shards)[..., 0]


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _take(array: Array, index: Array, axis: int) -> Array:
    return jnp.take_along_axis(array, index, axis, mode="clip")


@_take.defjvp
def _(axis: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """JAX's own gradient adds the examples one by one, and is 5% off after 2**22 of them."""
    (array, index), width = primals, primals[0].shape[axis]
    index, tangent = jnp.clip(index, 0, width - 1), tangents[0]
    if index.shape[axis] == 1 and isinstance(width, int) and width <= _RUN:
        columns = lax.broadcasted_iota(index.dtype, array.shape, array.ndim + axis)
        return _take(*primals, axis), jnp.where(columns == index, tangent, 0.0).sum(
            axis, keepdims=True
        )
    # Comparing would take as much memory as the logits. Each run of examples reads its own copy.
    sharers = index.size * width // max(array.size, 1) if isinstance(index.size * width, int) else 1
    if (copies := sharers // _RUN) > 1:
        tangent = jnp.repeat(tangent, copies, axis)
        turn = jnp.arange(index.size, dtype=index.dtype).reshape(index.shape) % copies
        index = index * copies + turn
    return _take(*primals, axis), jnp.take_along_axis(tangent, index, axis, mode="clip")
