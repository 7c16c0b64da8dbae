"""Walks the classes in chunks, computing the loss and every gradient as it goes.

The operands are `features [B, D]`, `kernel [D, C]`, `positives [B, K]`, `weights [B]`
or `[1]`, and optionally `bias [C]`, `pos_weight [C]`, a scalar `scale`, and `poison [B, 1]`, which
is NaN for an invalid example and else 1. The loss is the weighted sum over examples and classes.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss import _mesh
from jaxloss._autodiff import differentiated_as
from jaxloss._job import Operands, slope_dtype
from jaxloss._kernels.geometry import LANES, ceil_div, round_up

PER_CLASS = ("kernel", "bias", "pos_weight")


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Some of the classes. The class axis of each operand is split in two: `[groups, size]`."""

    operands: Operands
    # The class in each column, or -2 in a column that another chunk counts.
    columns: Array


# A chunk's loss and slopes. Those of `features` leave out the factor `scale`.
EvaluateChunk = Callable[[Chunk, frozenset[str]], tuple[Array, Operands]]


def evaluate(
    evaluate_chunk: EvaluateChunk,
    operands: Operands,
    wanted: frozenset[str],
    *,
    dtype: np.dtype,
    max_classes: int,
    groups: int = 1,
) -> tuple[Array, Operands]:
    walk = partial(_walk, evaluate_chunk, wanted, dtype, max_classes, groups)
    # Under `grad`, JAX lifts every broadcast constant out of a `scan` and into memory.
    # A loop with an array for its bound is spared that, but has no reverse mode.
    return differentiated_as(partial(walk, lambda count: jnp.add(count, 0)), partial(walk, int))(
        operands
    )


def _walk(
    evaluate_chunk: EvaluateChunk,
    wanted: frozenset[str],
    dtype: np.dtype,
    max_classes: int,
    groups: int,
    as_bound: Callable,
    operands: Operands,
) -> tuple[Array, Operands]:
    """Each chunk takes the same window of `groups` equal parts of the classes.

    If the compiler has split the classes over devices, every device thus has a share
    of every chunk, and nothing moves.
    """
    width = operands["kernel"].shape[1] // groups
    count, size = _cut(width, max_classes // groups)

    def grouped(name: str) -> Array:
        """Called inside the loop: a CPU copies an array that is reshaped before it."""
        return operands[name].reshape(*operands[name].shape[:-1], groups, width)

    # The slope of `scale` follows from that of `features`.
    asked = wanted - {"scale"} | ({"features"} if "scale" in wanted else set())

    def step(turn: Array | int, carried: tuple[Array, Operands]) -> tuple[Array, Operands]:
        # The last chunk steps back to stay in bounds. It goes first, so that its
        # neighbour overwrites the slopes of the columns they share.
        first = (count - 1 - jnp.int32(turn)) * size
        start = jnp.minimum(first, width - size)
        window = start + jnp.arange(size, dtype=jnp.int32)[None]
        columns = jnp.arange(groups, dtype=jnp.int32)[:, None] * width + window
        names = (name for name in PER_CLASS if name in operands)
        parts = {name: lax.dynamic_slice_in_dim(grouped(name), start, size, -1) for name in names}
        if count * size != width:
            bias = parts.get("bias", jnp.zeros(columns.shape, dtype))
            parts["bias"] = jnp.where(window >= first, bias, -jnp.inf)
            columns = jnp.where(window >= first, columns, -2)

        value, found = evaluate_chunk(Chunk(operands | parts, columns), asked)
        total, slopes = carried[0] + value, dict(carried[1])
        for name, slope in slopes.items():
            part = found[name].astype(slope.dtype)
            if name in PER_CLASS:
                slopes[name] = lax.dynamic_update_slice_in_dim(slope, part, start, -1)
            else:
                slopes[name] = slope + part
        return total, slopes

    def blank(name: str) -> Array:
        if name not in PER_CLASS:
            return jnp.zeros_like(operands[name], dtype)
        like = grouped(name)
        # An empty array saves a pass, but its type has no mesh for `vmap` to place it on.
        if _mesh.mesh_of([like]).explicit_axes:
            return jnp.zeros_like(like, slope_dtype(like.dtype))
        return lax.empty(like.shape, slope_dtype(like.dtype))

    axes = _mesh.varying_axes(*operands.values())
    start = (blank("weights").sum(), {name: blank(name) for name in asked})
    start = jax.tree.map(lambda array: _mesh.varying(array, axes), start)
    total, slopes = step(0, start) if count == 1 else lax.fori_loop(0, as_bound(count), step, start)

    slopes = {name: slope.reshape(operands[name].shape) for name, slope in slopes.items()}
    if "scale" in wanted:
        slopes["scale"] = jnp.sum(slopes["features"] * operands["features"].astype(dtype))
    if "scale" in operands and "features" in wanted:
        slopes["features"] *= operands["scale"]
    return total, {name: slopes[name].astype(slope_dtype(operands[name].dtype)) for name in wanted}


def _cut(width: int, most: int) -> tuple[int, int]:
    """How many chunks of what size. A round size spares XLA from padding its matmuls."""
    if width <= most:
        return 1, width
    unit = max(LANES, 1 << max(most // 16, 1).bit_length() - 1)
    count = ceil_div(width, max(unit, most // unit * unit))
    size = min(width, round_up(ceil_div(width, count), unit))
    return ceil_div(width, size), size


def groups_for(operands: Operands) -> int:
    """A number of groups that every even split of the classes over devices divides."""
    return math.gcd(operands["kernel"].shape[1], _mesh.devices_unseen(operands.values()))
