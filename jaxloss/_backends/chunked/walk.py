"""Cuts `LinearLogits` into blocks of examples and classes, and joins the blocks' results.

A backend nests the three steps: `flattened`, then `over_classes`, then `over_examples`.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._core.backend import Target
from jaxloss._core.job import INDICES, LOSS, Job, Operands, Wanted, axes_of
from jaxloss._core.numerics import ceil_div, padded, round_up

type Evaluate = Callable[[Job, Operands, Wanted], Operands]
# The last argument holds the sums over earlier blocks. A block pops any that it adds itself.
type Block = Callable[[Job, Operands, Wanted, Operands], Operands]

_EXAMPLES, _CLASSES = -2, -1
_CLASS_UNIT = 512  # A round size spares the matmuls from padding.
_MIN_TAPERED = 512  # Smaller blocks gain too little from skipping masked examples.
_TYPICAL_SIZE = 4096  # Stands in for a symbolic one.


def flattened(
    evaluate: Evaluate, logits_at_once: int, job: Job, operands: Operands, wanted: Wanted
) -> Operands:
    """Calls `evaluate` with one axis of examples, and so with kernel matrices `[1, D, C]`."""
    shape = job.shape(operands)
    examples = shape[:-1]
    layer = [
        v for k, v in operands.items() if k.endswith((".kernel", ".bias", ".scale", ".softcap"))
    ]
    if any(size != 1 for array in layer for size in array.shape[: len(examples)]):
        # Only `vmap` makes a layer for each example. It adds its axis in front.
        each = math.prod(map(known, shape[1:])) + sum(
            known(a.size) // known(a.shape[0]) for a in layer
        )
        return _mapped(evaluate, logits_at_once, logits_at_once // each, job, operands, wanted)

    def flat(array: Array) -> Array:
        own = array.shape[len(examples) :]
        if all(size == 1 for size in array.shape[: len(examples)]):
            return array.reshape(1, *own)
        return jnp.broadcast_to(array, (*examples, *own)).reshape(math.prod(examples), *own)

    def restored(name: str, array: Array) -> Array:
        shape = job.result_type(name, array.dtype, operands).shape
        if array.shape[0] != 1:
            array = array.reshape(*examples, *array.shape[1:])
            spread = [axis for axis, size in enumerate(shape) if size != array.shape[axis]]
            array = array.sum(spread) if spread else array
        return array.reshape(shape)

    is_total = job.result_type(LOSS, job.dtype, operands).size == 1
    flat_job = dataclasses.replace(job, sum_axes=(_EXAMPLES, _CLASSES) if is_total else (_CLASSES,))
    found = evaluate(flat_job, {name: flat(array) for name, array in operands.items()}, wanted)
    return {name: restored(name, array) for name, array in found.items()}


def _mapped(
    evaluate: Evaluate, logits: int, at_once: int, job: Job, operands: Operands, wanted: Wanted
) -> Operands:
    lead = job.lead(operands)
    shared = {k: v[0] for k, v in operands.items() if v.shape[0] == 1 and k != lead}
    own = {name: value for name, value in operands.items() if name not in shared}

    def one(own: Operands) -> Operands:
        return flattened(evaluate, logits // max(at_once, 1), job, shared | own, wanted)

    is_batched = at_once > 1 and isinstance(own[lead].shape[0], int)
    found = lax.map(one, own, batch_size=at_once if is_batched else None)
    return {k: v.sum(0, keepdims=True) if k in shared else v for k, v in found.items()}


def at_least_two(evaluate: Evaluate, job: Job, operands: Operands, wanted: Wanted) -> Operands:
    """Adds a masked example to a single one, whose axis would be taken for a broadcast."""
    if job.shape(operands)[_EXAMPLES] != 1:
        return evaluate(job, operands, wanted)
    operands = cleared(operands)
    operands |= {k: jnp.tile(v, (2, 1)) for k, v in operands.items() if k.endswith(".features")}
    operands["where"] = operands.get("where", True) & jnp.array([[True], [False]])
    return {name: value[:1] for name, value in evaluate(job, operands, wanted).items()}


def whole_tiles(job: Job, operands: Operands, depth_unit: int, width: int) -> Operands:
    """Pads the depth of each layer with zeros, and the classes to `width` with masked ones."""
    operands, classes = dict(operands), job.shape(operands)[_CLASSES]
    if width != classes:
        operands["class_mask"] = jnp.broadcast_to(operands.get("class_mask", True), (1, classes))
    for name, value in operands.items():
        if name.endswith(".features"):
            operands[name] = padded(value, len(value), round_up(value.shape[1], depth_unit))
        elif name.endswith(".kernel"):
            operands[name] = padded(value, 1, round_up(value.shape[1], depth_unit), width)
        elif name == "class_mask" or axes_of(name, value) == [None, _CLASSES]:
            operands[name] = padded(value, 1, width)
    return operands


def over_classes(
    evaluate: Evaluate, most: int, target: Target, job: Job, operands: Operands, wanted: Wanted
) -> Operands:
    """Takes at most `most` classes at a time, if the formula treats them independently."""
    classes = job.shape(operands)[_CLASSES]
    if job.by_row or not isinstance(classes, int) or classes <= max(most, _CLASS_UNIT):
        return evaluate(job, cleared(operands), wanted)
    size = _even_size(classes, most, _CLASS_UNIT)
    places, dtypes = _places(_CLASSES, job, operands, wanted)

    def step(start: Any, size: int, results: Operands) -> Operands:
        cut = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=size, axis=-1)
        part = {name: cut(value) if name in places else value for name, value in operands.items()}
        if INDICES in part:
            part[INDICES] -= start
        found = {k: v.astype(dtypes[k]) for k, v in evaluate(job, cleared(part), dtypes).items()}
        write = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=-1)
        return {
            k: write(results[k], v) if k in places else results[k] + v for k, v in found.items()
        }

    zeros = job.zeros(operands, dtypes)
    results = {name: target.blank(v) if name in places else v for name, v in zeros.items()}
    count, left_over = divmod(classes, size)
    results = lax.fori_loop(0, count, lambda i, results: step(i * size, size, results), results)
    if not left_over:
        return results
    results, start = _in_turn(results, count * size)
    return step(start, left_over, results)


def over_examples(
    block: Block, most: int, unit: int, stops: bool, job: Job, operands: Operands, wanted: Wanted
) -> Operands:
    """Takes a multiple of `unit` examples at a time, and at most `most`, the unmasked first.

    If it `stops`, it does so after the last of those. JAX cannot differentiate that in reverse.
    """
    examples = job.shape(operands)[_EXAMPLES]
    size, is_static = _even_size(known(examples), most, unit), isinstance(examples, int)
    where = operands.get("where", jnp.ones((1, 1), bool))
    has_mask = where.shape[0] != 1
    tapers = stops and has_mask and size >= _MIN_TAPERED
    is_whole = size == examples and not (tapers or (has_mask and unit > 1))
    if is_whole or examples == 0 or not (stops or is_static):
        return block(job, operands, wanted, {})
    operands = operands | {"where": jnp.broadcast_to(where, (examples, where.shape[1]))}
    # Past the kept examples the index is out of range, and reads give 0.
    order, kept = jnp.arange(examples, dtype=jnp.int32), where.any(_CLASSES)
    if has_mask:
        order = jnp.sort(jnp.where(kept, order, examples), stable=False)
    length = examples + size if tapers or not is_static else round_up(examples, size)
    order = jnp.pad(order, (0, length - examples), constant_values=examples)
    places, dtypes = _places(_EXAMPLES, job, operands, wanted)
    is_single = is_static and examples <= size and not tapers
    dtypes = wanted if is_single else dtypes

    def step(first: Any, size: int, turn: Any, results: Operands) -> Operands:
        start, results = first + turn * size, dict(results)
        rows = lax.dynamic_slice_in_dim(order, start, size)
        part = operands | {k: _rows(operands[k], rows) for k in operands if k in places}
        found = {k: v.astype(dtypes[k]) for k, v in block(job, part, dtypes, results).items()}
        write = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return {
            k: write(results[k], v) if k in places else results.get(k, 0) + v
            for k, v in found.items()
        }

    results = job.zeros(operands, dtypes)
    results |= {k: padded(results[k], length, results[k].shape[1]) for k in results if k in places}
    if tapers:  # Each block costs a pass over the kernel's gradient, so only the last are small.
        count, small = kept.sum(dtype=jnp.int32), round_up(ceil_div(size, 4), unit)
        whole = (count + size * 3 // 8) // size
        results = lax.fori_loop(0, whole, partial(step, 0, size), results)
        rest = ceil_div(count - whole * size, small)
        results = lax.fori_loop(0, rest, partial(step, whole * size, small), results)
    else:  # The first block starts the sums, which spares one such pass.
        results = step(0, size, 0, {name: v for name, v in results.items() if name in places})
    if not (tapers or is_single):
        results, order = _in_turn(results, order)
        count = ceil_div(examples, size)
        if stops and is_static:
            # XLA would unroll a single turn and keep two sums: 1.6× the memory in distillation.
            count = lax.optimization_barrier(jnp.int32(count))
        results = lax.fori_loop(1, count, partial(step, 0, size), results)
        # The last block must be done with its matrix, whose place the cast sums then take.
        # That keeps the mean of the terms within its bound at 8192×1024×151936: 1867 MiB, not 2100.
        results = lax.optimization_barrier(results)

    def unsorted(array: Array) -> Array:
        if not has_mask:
            return array[:examples]
        return _rows(array, jnp.where(kept, kept.cumsum(dtype=jnp.int32) - 1, length))

    return {name: unsorted(v) if name in places else v for name, v in results.items()}


def _in_turn(results: Operands, place: Any) -> tuple[Operands, Any]:
    """Holds back the next block's `place` until the earlier blocks have their `results`.

    Otherwise XLA may run two side by side: 1.7× the memory at 16384×768×50257.
    """
    return lax.optimization_barrier((results, place))


def _rows(array: Array, rows: Array) -> Array:
    return array.at[rows].get(mode="fill", fill_value=0)


def cleared(operands: Operands) -> Operands:
    """Clears what masked examples and classes hold: a matmul would spread NaN from there."""
    operands = dict(operands)
    width = next(value.shape[-1] for name, value in operands.items() if name.endswith(".kernel"))
    if "where" in operands and operands["where"].shape[0] == 1 != operands["where"].shape[1]:
        operands["class_mask"] = operands.pop("where")
    for mask in [operands[name] for name in ("where", "class_mask") if name in operands]:
        keep = {".features": mask.any(_CLASSES, keepdims=True)}
        if mask.shape[1] == width:
            classes = mask.any(_EXAMPLES, keepdims=True)
            keep |= {".kernel": classes[:, None], ".bias": classes}
        for name, value in operands.items():
            kept = keep.get(name[name.find(".") :])
            if kept is not None and jnp.broadcast_shapes(kept.shape, value.shape) == value.shape:
                operands[name] = jnp.where(kept, value, jnp.zeros((), value.dtype))
    return operands


def _places(axis: int, job: Job, operands: Operands, wanted: Wanted) -> tuple[set[str], Wanted]:
    """The operands and results that run along `axis`. Other results are sums, and so wide."""
    arrays = operands | {k: job.result_type(k, v, operands) for k, v in wanted.items()}
    places = {name for name, value in arrays.items() if axis in axes_of(name, value)}
    return places, {name: dtype if name in places else job.dtype for name, dtype in wanted.items()}


def _even_size(length: int, most: int, unit: int) -> int:
    """The size of the fewest blocks, of whole units and at most `most`, that cover `length`."""
    count = ceil_div(length, max(most // unit, 1) * unit)
    return round_up(ceil_div(length, max(count, 1)), unit)


def known(size: Any) -> int:
    return max(size, 1) if isinstance(size, int) else _TYPICAL_SIZE
