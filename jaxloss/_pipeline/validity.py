"""Settles which terms are masked and which are invalid, and tells the user of the latter."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._core import mesh
from jaxloss._core.domains import CLASS_MASS, Domain, is_mass
from jaxloss._core.formula import Role
from jaxloss._core.job import Job
from jaxloss._core.numerics import at_least
from jaxloss._core.operands import Key, Operands, linear_sides
from jaxloss._pipeline.sharding import Layout

# For each message: whether it applies, and an offending value to put into it.
type Findings = dict[str, tuple[Array, Array]]

_MASK = Domain("boolean, or all 0 and 1", 0, 1, whole=True, hint="To scale terms use weights=.")
_ON_A_MASKED_CLASS = (
    "labels must not point at a masked class, but holds {}. Mask the whole example, with "
    "where= or ignore_index=."
)
_INT32 = np.iinfo(np.int32)


def screen(
    job: Job, operands: Operands, layout: Layout, ignore_index: int | None
) -> tuple[Operands, Findings]:
    """The operands with boolean masks, int32 indices and `"valid"`, and what is invalid.

    Under `jit` nothing reads the findings, so XLA drops the search for them.
    """
    findings: Findings = {}
    operands, axis = dict(operands), job.class_axis
    class_shards = layout.shards([axis] if layout.axes else [])

    def narrow(name: str, keep: Array) -> None:
        operands[name] = operands[name] & keep if name in operands else keep

    def any_class(flags: Array) -> Array:
        return mesh.sum_over(flags.any(axis, keepdims=True).astype(jnp.int32), class_shards) > 0

    for name in sorted(k for k in operands if k in (Key.WHERE, Key.CLASS_MASK)):
        if (mask := operands[name]).dtype != jnp.bool_:
            operands[name], valid, found = _read_mask(mask)
            findings |= found
            # A layer's terms are summed over the classes, and must not get a flag each.
            is_of_row = name == Key.CLASS_MASK or (
                linear_sides(operands) and name in layout.per_class
            )
            narrow(Key.VALID, ~any_class(~valid) if is_of_row else valid)
    if Key.CLASS_MASK in operands:
        narrow(Key.WHERE, any_class(operands[Key.CLASS_MASK]))

    lists = [k for k in operands if k in (Key.INDICES, Key.EXCLUDE) or job.role(k) is Role.LISTED]
    for name in [name for name in operands if job.role(name) is Role.EXAMPLE] + lists:
        classes = mesh.whole_size(job.shape(operands)[axis], class_shards)
        given = _saturated(lax.stop_gradient(operands[name]))
        operands[name] = given.astype(jnp.int32)
        if ignore_index is not None and name not in lists:
            narrow(Key.WHERE, given != min(max(int(ignore_index), _INT32.min), _INT32.max))
        keep = operands[Key.WHERE].any(axis, keepdims=True) if Key.WHERE in operands else True
        title, indices = _index_domain(job, name, classes, name in lists)
        valid = indices.contains(given)
        findings[indices.message(title)] = _find(~valid & keep, given)
        # The job itself checks a lone index's range.
        if name in lists or given.dtype != jnp.int32:
            narrow(Key.VALID, valid.all(axis, keepdims=True))
        if name not in lists and Key.CLASS_MASK in operands:
            counts = mesh.pick(operands[Key.CLASS_MASK], operands[name], axis, class_shards)
            findings[_ON_A_MASKED_CLASS] = _find(valid & ~counts & keep, given)
            narrow(Key.VALID, counts)

    if Key.EXCLUDE in operands and "labels" in operands:
        is_label = operands[Key.EXCLUDE] == operands["labels"]
        operands[Key.EXCLUDE] = jnp.where(is_label, -1, operands[Key.EXCLUDE])
    if Key.CLASS_IDS in operands:
        ids = operands[Key.CLASS_IDS]
        operands[Key.LABEL_IDS] = mesh.pick(ids, operands["labels"], axis, class_shards)

    if Key.VALUES in operands:
        values, used = operands[Key.VALUES].astype(job.dtype), operands[Key.INDICES] >= 0
        operands[Key.VALUES], values = at_least(values, 0.0), lax.stop_gradient(values)
        if Key.CLASS_MASK in operands:
            used &= mesh.pick_each(operands[Key.CLASS_MASK], operands[Key.INDICES], class_shards)
        invalid = _lacks_mass(values, used, axis, ()) & operands.get(Key.WHERE, True)
        findings[CLASS_MASS.message("SparseLabels.values")] = _find(invalid, values)
        narrow(Key.VALID, ~invalid.any(axis, keepdims=True))

    keep = operands.get(Key.WHERE, True) & operands.get(Key.CLASS_MASK, True)
    for name, value in operands.items():
        if (domain := job.domain(name)) and value.dtype != jnp.bool_:
            value = lax.stop_gradient(value).astype(job.dtype)
            invalid = ~domain.contains(value) & _any_like(keep, value)
            if domain is CLASS_MASS:
                invalid = _lacks_mass(value, keep, axis, class_shards)
            findings[domain.message(name.rpartition(".")[2])] = _find(invalid, value)
    return operands, findings


def checked_mask(mask: Array) -> tuple[Array, Array]:
    """For a mask that is used before `screen` sees it: what it keeps, and where it is valid."""
    keep, valid, findings = _read_mask(mask)
    if not isinstance(valid, jax.core.Tracer):
        report(findings)
    return keep, valid


def _read_mask(mask: Array) -> tuple[Array, Array, Findings]:
    mask = lax.stop_gradient(mask).astype(jnp.float32)
    valid = _MASK.contains(mask)
    return mask != 0, valid, {_MASK.message("where"): _find(~valid, mask)}


def _any_like(keep: Any, value: Array) -> Any:
    """Whether each entry of `value` meets anything that is kept, without broadcasting the two."""
    axes = [axis for axis in range(jnp.ndim(keep)) if value.shape[axis] == 1]
    return jnp.any(keep, axes, keepdims=True)


def _lacks_mass(labels: Array, used: Any, axis: int, shards: mesh.Shards) -> Array:
    positive = jnp.where(used & (labels > 0), labels, 0.0).sum(axis, keepdims=True)
    return ~is_mass(labels, mesh.sum_over(positive, shards)) & used


def _index_domain(job: Job, name: str, classes: Any, is_padded: bool) -> tuple[str, Domain]:
    sparse = "SparseLabels.indices" if job.by_row else "Positives.indices"
    low, padding = (-1, " or -1") if is_padded else (0, "")
    hint = "-1 is the only padding" if low else "ignore_index= or where= skips padding"
    description = f"class indices in [0, {classes}){padding}"
    hint = f"Classes count from 0, and {hint}."
    return sparse if name == Key.INDICES else name, Domain(
        description, low, classes - 1, whole=True, hint=hint
    )


def _saturated(indices: Array) -> Array:
    """Integers as int32, without wrapping: that could land on a valid class."""
    if jnp.issubdtype(indices.dtype, jnp.floating):
        return indices
    if indices.itemsize >= 4 and indices.dtype != jnp.int32:
        indices = jnp.clip(indices, max(_INT32.min, jnp.iinfo(indices.dtype).min), _INT32.max)
    return indices.astype(jnp.int32)


def _find(invalid: Array, values: Array) -> tuple[Array, Array]:
    """One reduction gives both answers, because `nothing` is below every example."""
    is_float = jnp.issubdtype(values.dtype, jnp.floating)
    nothing = jnp.finfo(values.dtype).min if is_float else _INT32.min
    least = np.nextafter(nothing, -nothing) if is_float else nothing + 1
    example = jnp.where(invalid, jnp.maximum(values, least), nothing).max(initial=nothing)
    return example != nothing, example


def any_invalid(findings: Findings) -> Array | None:
    """One flag for all, because each that an eager call reads is a trip to the device."""
    flags = [invalid for invalid, _ in findings.values()]
    return functools.reduce(jnp.logical_or, flags) if flags else None


def report(findings: Findings) -> None:
    if messages := [text.format(value) for text, (invalid, value) in findings.items() if invalid]:
        raise ValueError(" ".join(messages))


def report_when_run(findings: Findings) -> None:
    """`report` from inside a compiled program. It costs a trip to the host."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(findings)):
        jax.debug.callback(report, _of_whole_batch(findings))
    else:
        report(findings)


@jax.custom_batching.custom_vmap
def _of_whole_batch(findings: Findings) -> Findings:
    """Under `vmap`, a callback would be repeated for each element of the batch."""
    return findings


@_of_whole_batch.def_vmap
def _(size: int, mapped: list, findings: Findings) -> tuple[Findings, Any]:
    merged = {text: _find(*pair) for text, pair in findings.items()}
    return _of_whole_batch(merged), jax.tree.map(lambda _: False, merged)
