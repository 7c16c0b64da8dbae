"""Every trick that steers XLA's fusion, with its cause and what it buys.

None changes more than the order of a sum. None is differentiated either: a target without
a platform gets none of them. The figures are for value and gradient, on JAX 0.11.2.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._core.backend import Target
from jaxloss._core.job import Job
from jaxloss._core.operands import Operands

_CPU_RUN = 32  # XLA splits any longer sum, and then does not fuse it.
_SCATTERED = 64  # In narrower rows a CPU compares faster than it scatters.


def recomputed(job: Job, operands: Operands, target: Target) -> Operands:
    """The operands of an elementwise gradient, so that XLA does not know them for the value's.

    A CPU would write their common exponential to memory. Computing it twice is 1.9× as fast on
    a large sigmoid.
    """
    if target.platform != "cpu":
        return operands
    full = (job.dtype, job.shape(operands))
    return {k: _disguised(v) if (v.dtype, v.shape) == full else v for k, v in operands.items()}


def fused_sums(
    of: Callable[[Operands], Operands], operands: Operands, axes: Sequence[int], target: Target
) -> Operands:
    """Sums over `axes` of each array in `of(operands)`, which must be elementwise."""
    terms = of(operands)
    is_whole = target.devices == 1 and all(_has_static_size(t) for t in terms.values())
    if target.platform == "cpu" and is_whole and -1 in axes:
        terms = _cpu_runs(of, operands)
    elif target.platform == "cpu":
        terms = jax.tree.map(_fenced, terms)
    return {name: value.sum(axes, keepdims=True) for name, value in terms.items()}


def fused_maxima(
    of: Callable[[Operands], Operands], operands: Operands, axis: int, target: Target
) -> Operands:
    """`of(operands)`, perhaps shortened along `axis`, with the same maxima.

    A CPU would write the terms to memory first: 1.9× on the value of a softmax with dense labels.
    """
    terms = of(operands)
    is_whole = target.devices == 1 and all(_has_static_size(t) for t in terms.values())
    if target.platform == "cpu" and is_whole and axis == -1 and not terms.keys() & operands.keys():
        return _cpu_runs(of, operands, jnp.maximum, -math.inf)
    return terms


def stores_rows(job: Job, operands: Operands, target: Target) -> bool:
    """Whether to sum the rows from memory, where a CPU keeps their exponentials anyway.

    That is 3× on a softmax over 50 classes.
    """
    rows = operands[job.formula.predictions]
    is_wide = _has_static_size(rows) and rows.shape[job.class_axis] > _CPU_RUN
    return target.platform == "cpu" and target.devices == 1 and is_wide and not job.class_shards


def scatters(job: Job, operands: Operands, target: Target) -> bool:
    """Whether to set one class of each stored row by a scatter, and spare a comparison for each.

    That is 1.3× on softmax. A gradient that is rounded afterwards would be one more array in
    memory, and take three times as long.
    """
    rows = operands[job.formula.predictions]
    is_stored = stores_rows(job, operands, target)
    return is_stored and rows.dtype == job.dtype and rows.shape[job.class_axis] >= _SCATTERED


def hidden_zeros(job: Job, operands: Operands, columns: Array) -> Array:
    """A 0 for each logit, made from each row's listed `columns`, which are at least -1.

    XLA would fold the sums of zeros that it knows: 50 s of compiling at 512×16000 on a CPU.
    """
    return jnp.broadcast_to(columns[..., :1] < -1, job.shape(operands)).astype(job.dtype)


def _fenced(terms: Array) -> Array:
    """A select, which changes nothing.

    A CPU hands a sum to a library, together with the arithmetic before it, and writes each
    input of that arithmetic to memory. The library has no select, so this stops it there:
    4× on sigmoid, also when the user writes the sum.
    """
    return jnp.where(terms == terms, terms, jnp.nan)


def _cpu_runs(
    of: Callable[[Operands], Operands], operands: Operands, combine: Any = jnp.add, start: float = 0
) -> Operands:
    """Shortens the last axis by reductions that the library does not recognise.

    The terms then never reach memory: 1.7× on a large sigmoid, and 4× on distillation.
    The operands are sliced first, because XLA writes terms that are sliced afterwards.
    """
    width = max(value.shape[-1] for value in operands.values())
    even = width if width < _CPU_RUN else width - width % _CPU_RUN

    def between(first: int, stop: int) -> Operands:
        part = {k: v[..., first:stop] if v.shape[-1] == width else v for k, v in operands.items()}
        return jax.tree.map(sums_of_runs, of(part))

    def sums_of_runs(terms: Array) -> Array:
        runs = terms.reshape(*terms.shape[:-1], -1, min(terms.shape[-1], _CPU_RUN))
        sums = lax.reduce(
            runs, runs.dtype.type(start), lambda a, b: combine(a, _disguised(b)), (terms.ndim,)
        )
        return combine.reduce(_fenced(sums), -1, keepdims=True)

    found = between(0, even)
    return found if even == width else jax.tree.map(combine, found, between(even, width))


def _disguised(array: Array) -> Array:
    bits = lax.bitcast_convert_type(array, f"int{8 * array.itemsize}")
    return lax.bitcast_convert_type(bits | bits, array.dtype)


def _has_static_size(array: Array) -> bool:
    return isinstance(array.size, int) and array.size > 0
