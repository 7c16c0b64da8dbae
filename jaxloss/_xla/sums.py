"""Sums in the forms that XLA fuses with the arithmetic before them. Each was measured.

The CPU backend hands a plain sum to a library that has no select, so the terms go through
memory, and it fuses no long sum of its own. So a CPU first sums short runs, by an addition
that the library does not recognise.

Axes are negative, and keep a size of 1. The terms come as an elementwise function and its
operands, because XLA writes terms to memory if they are sliced after they are computed.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._job import Operands
from jaxloss._mesh import devices_unseen
from jaxloss._xla import fusion

_CPU_RUN = 32  # XLA splits any longer sum, and then does not fuse it.
_CPU_PARTS = 4  # Few enough for LLVM to unroll, even with a long formula.
_GPU_RUN = 512
_LONG_SUM = 2**24


def over(axes: Sequence[int], of: Callable[[Operands], Array], operands: Operands) -> Array:
    """The sum of `of(operands)` over `axes`."""
    shape = jnp.broadcast_shapes(*(value.shape for value in operands.values()))
    long = [axis for axis in axes if shape[axis] != 1]
    if not long or not fusion.on_one_cpu(operands.values()):
        return total(of(operands), axes)
    found = along(max(long), lambda part: {"terms": of(part)}, _merged(operands, shape, long))
    return total(found["terms"], axes)


def along(axis: int, of: Callable[[Operands], Operands], operands: Operands) -> Operands:
    """Several sums over one axis."""
    if not fusion.on_one_cpu(operands.values()):
        fence = fusion.fenced if fusion.on_cpu() else jnp.asarray
        return {name: fence(terms).sum(axis, keepdims=True) for name, terms in of(operands).items()}
    shape = jnp.broadcast_shapes(*(value.shape for value in operands.values()))
    width, is_innermost = shape[axis], math.prod(shape[axis:]) == shape[axis]
    short = _CPU_RUN if is_innermost else _CPU_PARTS
    if width <= short:
        return {k: jnp.expand_dims(_short_sum(v, axis), axis) for k, v in of(operands).items()}

    def between(start: int, stop: int) -> Operands:
        cut = partial(lax.slice_in_dim, start_index=start, limit_index=stop, axis=axis)
        return {k: cut(v) if v.shape[axis] == width else v for k, v in operands.items()}

    even = width - width % short
    partial_sums = _first_stage(of(between(0, even)), axis, is_innermost)
    found = {k: fusion.fenced(v.sum(axis, keepdims=True)) for k, v in partial_sums.items()}
    if even == width:
        return found
    return jax.tree.map(jnp.add, found, along(axis, of, between(even, width)))


def _first_stage(terms: Operands, axis: int, is_innermost: bool) -> Operands:
    """Shortens `axis`. LLVM vectorises along a run only for a lone sum of adjacent terms.

    Otherwise this adds a few equal parts of the axis, and LLVM vectorises within the parts.
    """

    def split(array: Array, *sizes: int) -> Array:
        return array.reshape(*array.shape[:axis], *sizes, *array.shape[axis:][1:])

    share_a_loop = len(terms) > 1 and len({value.shape for value in terms.values()}) == 1
    if is_innermost and not share_a_loop:
        return {k: _short_sum(split(v, -1, _CPU_RUN), axis) for k, v in terms.items()}
    parts = {name: split(value, _CPU_PARTS, -1) for name, value in terms.items()}
    if share_a_loop:
        return _short_sum(parts, axis - 1)
    return {name: _short_sum(value, axis - 1) for name, value in parts.items()}


def total(terms: Array, axes: Sequence[int]) -> Array:
    """The sum of terms that a CPU may write to memory."""
    if not axes:
        return terms
    if fusion.on_cpu():
        return fusion.fenced(terms).sum(axes, keepdims=True)

    trailing = next(count for count in range(terms.ndim + 1) if -count - 1 not in axes)
    kept, summed = terms.shape[: terms.ndim - trailing], terms.shape[terms.ndim - trailing :]
    is_long = isinstance(terms.size, int) and terms.size >= _LONG_SUM
    runs, left_over = divmod(math.prod(summed), _GPU_RUN) if is_long else (0, 1)
    if jax.default_backend() == "gpu" and not left_over and devices_unseen([terms]) == 1:
        # XLA's fastest fused sum is over short runs.
        partial_sums = fusion.unmerged(terms.reshape(*kept, runs, _GPU_RUN).sum(-1))
        terms = partial_sums.reshape(*kept, *(1,) * (trailing - 1), runs)
    return terms.sum(axes, keepdims=True)


def _merged(operands: Operands, shape: tuple[int, ...], axes: list[int]) -> Operands:
    """With `axes` joined into the last of them, if no operand is in the way.

    Narrow rows then fill whole vectors.
    """
    first, last = min(axes), max(axes)
    width = math.prod(shape[axis] for axis in axes)
    widths = {k: math.prod(v.shape[first:][: last - first + 1]) for k, v in operands.items()}
    if math.prod(shape[first:][: last - first + 1]) != width or set(widths.values()) - {1, width}:
        return operands
    return {
        k: v.reshape(*v.shape[:first], *(1,) * (last - first), widths[k], *v.shape[last:][1:])
        for k, v in operands.items()
    }


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _short_sum(terms: Any, axis: int) -> Any:
    """One loop over an array, or over several of one shape."""
    add = partial(jax.tree.map, lambda sum_, term: sum_ + fusion.disguised(term))
    zeros = jax.tree.map(lambda array: array.dtype.type(0), terms)
    return lax.reduce(terms, zeros, add, (jax.tree.leaves(terms)[0].ndim + axis,))


@_short_sum.defjvp
def _(axis: int, primals: tuple, tangents: tuple) -> tuple:
    return _short_sum(*primals, axis), jax.tree.map(partial(jnp.sum, axis=axis), tangents[0])
