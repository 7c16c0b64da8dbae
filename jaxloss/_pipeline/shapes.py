"""Checks each argument's shape against its role, and gives all of them one rank.

Nothing here broadcasts silently, and nothing combines two arrays: they may be sharded apart.
"""

import itertools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._core.formula import Operand, Role, Term
from jaxloss._core.job import Job
from jaxloss._core.layer_shapes import SMALL_PARTS, Varies, require_variation
from jaxloss._core.linear_logits import HIGHEST_CAP, LinearLogits, addends, require_addend
from jaxloss._core.mesh import as_shards, whole_size
from jaxloss._core.negatives import compact
from jaxloss._core.operands import (
    HIDING,
    Key,
    Operands,
    Part,
    Shape,
    addend_name,
    is_quantised,
    part_of,
    side_of,
)
from jaxloss._core.sparse_labels import Positives, SparseLabels
from jaxloss._pipeline.arguments import Request, arithmetic_dtype, floats, real, scalar

_HIGHEST_BIAS = 2.0**6 * HIGHEST_CAP


def prepare(request: Request, arrays: dict[str, Any]) -> tuple[Job, Operands]:
    formula = request.formula
    is_elementwise = formula.term is Term.ELEMENT
    view = _View(request, _shape(formula.predictions, arrays[formula.predictions]))
    sparse = (SparseLabels if formula.term is Term.ROW else Positives,) * formula.takes_logits
    operands: Operands = {}
    for name, value in arrays.items():
        operand = formula.operands.get(name)
        if name == "normalizer" or (operand and operand.role is Role.SCALAR):
            operands[name] = view.with_rank(scalar(name, value))
        elif name == Key.WHERE:
            operands |= view.mask(real(name, value))
        elif name == Key.EXCLUDE:
            operands[name] = _with_a_slot(view.listed(name, value))
        elif name == Key.CLASS_IDS:
            operands[name] = view.per_class(name, _in_32_bits(value, request.axis_name))
        elif operand is None or operand.role is Role.TERM:
            operands[name] = view.per_term(name, real(name, value))
        elif operand.role is Role.LOGITS and isinstance(value, LinearLogits):
            operands |= view.linear(name, value, operand.hint)
        elif name == "labels" and operand.role is Role.ELEMENT and isinstance(value, sparse):
            operands |= view.sparse(value)
        elif operand.role is Role.CLASS:
            operands[name] = view.per_class(name, real(name, value))
        elif operand.role is Role.LISTED:
            operands[name] = _with_a_slot(view.listed(name, value))
        elif operand.role is Role.CONSTANT:
            operands[name] = view.with_rank(real(name, value).ravel())
        elif operand.role is Role.EXAMPLE:
            operands[name] = view.class_indices(name, value, operand.hint)
        else:
            operands[name] = view.per_element(name, value, operand)

    sum_axes: tuple[int, ...]
    if request.reduction == "none":
        sum_axes = () if is_elementwise else (view.class_axis,)
    else:
        sum_axes = view.axes if is_elementwise else tuple(range(-view.rank, 0))
    reduces_last_axis = -1 in sum_axes and (is_elementwise or view.axes == (-1,))
    if not reduces_last_axis and any(isinstance(v, LinearLogits) for v in arrays.values()):
        raise ValueError(
            "The classes of LinearLogits are the last axis, and the loss must reduce over "
            f"them, but axis is {request.axis} and reduction is {request.reduction!r}."
        )

    # Masks and indices that came as floats have no say in the precision.
    exact: set[str] = {Key.WHERE, Key.CLASS_MASK, Key.INDICES, *HIDING}
    exact |= {k for k, v in formula.operands.items() if v.role in (Role.EXAMPLE, Role.LISTED)}
    dtype = arithmetic_dtype(v for k, v in operands.items() if k not in exact | {"normalizer"})
    for name, value in operands.items():
        # With x64 enabled, Python scalars and lists of ints arrive in 64 bits.
        if name not in exact and value.itemsize > dtype.itemsize:
            operands[name] = value.astype(dtype)
        if part_of(name) is Part.SOFTCAP:
            operands[name] = jnp.minimum(value.astype(dtype), HIGHEST_CAP)
        if part_of(name) is Part.BIAS and Part.SOFTCAP.of(side_of(name)) in operands:
            # The cap saturates all the same, and its slope then meets no inf * 0.
            operands[name] = jnp.clip(value.astype(dtype), -_HIGHEST_BIAS, _HIGHEST_BIAS)
    job = Job(
        formula,
        request.settings,
        dtype,
        sum_axes,
        view.class_axis,
        (),
        request.implementation,
        _matmul_precision(arrays),
        int(request.memory_limit),
        request.hints,
    )
    return job, operands


def batch_size(request: Request, arrays: dict[str, Any]) -> Any:
    """What "batchmean" divides by."""
    name = request.formula.predictions
    shape = _shape(name, arrays[name])
    is_class_axis = (_View(request, shape).class_axes or (-1,))[0] == -len(shape)
    shards = as_shards(request.ring_name) + as_shards(request.axis_name) * is_class_axis
    return whole_size((*shape, 1)[0], shards)


def _matmul_precision(arrays: dict[str, Any]) -> Any:
    """It is read now: a backend is traced later, outside the user's `with` block."""
    layers = (addends(value) for value in arrays.values() if isinstance(value, LinearLogits))
    default = jax.config.jax_default_matmul_precision or "default"
    asked = {layer.precision or default for layer in itertools.chain(*layers)} or {default}
    # One precision serves all the matmuls of a job, so it must be no lower than any.
    return asked.pop() if len(asked) == 1 else "highest"


def _shape(name: str, predictions: Any) -> Shape:
    return (predictions if isinstance(predictions, LinearLogits) else real(name, predictions)).shape


class _View:
    """The predictions' shape, and how each kind of argument lines up with it."""

    def __init__(self, request: Request, shape: Shape):
        self._request, self.shape = request, shape
        self._is_elementwise = request.formula.term is Term.ELEMENT
        # Like NumPy, take the last axis of a scalar to be no axis.
        is_scalar = self._is_elementwise and not shape and request.axis == -1
        self.axes = () if is_scalar else _axes(request.axis, len(shape))
        self.class_axes = () if self._is_elementwise else self.axes
        self._terms = tuple(shape[a] for a in range(-len(shape), 0) if a not in self.class_axes)
        # One class axis stays where it is. Several, or none, become one at the end.
        self.class_axis = self.class_axes[0] if len(self.class_axes) == 1 else -1
        self.rank = len(self._terms) + (not self._is_elementwise)

    def with_rank(self, array: Array) -> Array:
        return array.reshape((1,) * (self.rank - array.ndim) + array.shape)

    def per_element(self, name: str, value: Any, operand: Operand) -> Array:
        is_predictions = name == self._request.formula.predictions or operand.role is Role.LOGITS
        array = floats(name, value) if is_predictions else real(name, value)
        if self._is_elementwise and array.ndim == 0:
            return self.with_rank(array)
        hint = "Labels never broadcast, unless they are a scalar." * self._is_elementwise
        self._require_shape(name, array.shape, operand.hint or hint)
        return self._with_one_class_axis(array)

    def linear(self, side: str, logits: LinearLogits, hint: str) -> Operands:
        self._require_shape(side, logits.shape, hint)
        found = {}
        for place, layer in enumerate(addends(logits)):
            if place:
                require_addend(layer, self.shape, ValueError)
            name, kernel = addend_name(side, place), real("kernel", layer.kernel)
            kernel = kernel if is_quantised(kernel) else floats("kernel", kernel)
            found[Part.FEATURES.of(name)] = floats("features", layer.features)
            found[Part.KERNEL.of(name)] = kernel.reshape((1,) * (self.rank - 1) + kernel.shape)
            for part, ways in SMALL_PARTS.items():
                if not isinstance(value := getattr(layer, part), LinearLogits | None):
                    array = real(part, value)
                    varies = require_variation(part, array, self.shape, ValueError, *ways)
                    array = array.reshape(()) if varies is Varies.NOT else array
                    found[part.of(side if part is Part.BIAS else name)] = self.with_rank(array)
        return found

    def per_term(self, name: str, array: Array) -> Array:
        """A scalar, or an array of the terms' rank whose size-1 axes broadcast."""
        if self._keeps_class_axes(array):
            array = array.squeeze(self.class_axes)
        array = _broadcastable(name, array, self._terms)
        return array if self._is_elementwise else jnp.expand_dims(array, self.class_axis)

    def mask(self, array: Array) -> Operands:
        has_class_axes = self.class_axes and array.ndim == len(self.shape)
        # With split classes, a class axis of size 1 may be this device's share of more.
        if not has_class_axes or (self._keeps_class_axes(array) and not self._request.axis_name):
            where = self.per_term("where", array)
            if self._request.formula.optax_masks_classes and not has_class_axes:
                self._require_one_reading(array.shape)
            return {Key.WHERE: where}
        shape = list(_broadcastable("where", array, self.shape).shape)
        for axis in self.class_axes:
            shape[axis] = self.shape[axis]
        return {Key.CLASS_MASK: self._with_one_class_axis(jnp.broadcast_to(array, shape))}

    def per_class(self, name: str, array: Array) -> Array:
        if self._is_elementwise and array.ndim == self.rank > 1:
            return _broadcastable(name, array, self.shape)
        if self._request.formula.term is not Term.ROW:
            return self._scalar_or_last_axis(name, array)
        given = tuple(self.shape[axis] for axis in self.class_axes)
        if array.shape not in (given, (math.prod(given),)):
            raise ValueError(
                f"{name} must have one value for each class, shape {given}, "
                f"but has shape {array.shape}."
            )
        others = [axis for axis in range(-self.rank, 0) if axis != self.class_axis]
        return jnp.expand_dims(array.ravel(), others)

    def class_indices(self, name: str, value: Any, hint: str) -> Array:
        array = _indices(name, value, hint)
        if array.shape != self._terms and self._keeps_class_axes(array):
            array = array.squeeze(self.class_axes)
        if array.shape not in (self._terms, (*self._terms, 1)):
            raise ValueError(
                f"{name} must have shape {self._terms}, one index for each example of the "
                f"predictions {self.shape} with the classes on axis={self._request.axis}, but "
                f"has shape {jnp.shape(value)}. For channels first, pass axis=1. {hint}"
            )
        if any(self.shape[axis] == 0 for axis in self.class_axes):
            raise ValueError(f"The predictions have no class to index: shape {self.shape}.")
        return jnp.expand_dims(array.reshape(self._terms), self.class_axis)

    def listed(self, name: str, value: Any, hint: str = "") -> Array:
        indices = _indices(name, value, hint)
        if self.class_axes not in ((), (-1,)):
            raise ValueError(f"{name} needs the classes on the last axis.")
        if indices.shape[:-1] != self.shape[:-1] or indices.ndim == 0 or indices.dtype == jnp.bool_:
            raise ValueError(
                f"{name} must be integers of shape "
                f"({', '.join([*map(str, self.shape[:-1]), 'K'])}), but is {indices.dtype} of "
                f"shape {indices.shape}. For one class a row, pass indices[..., None]."
            )
        return indices

    def sparse(self, labels: Positives | SparseLabels) -> Operands:
        kind = type(labels).__name__
        if not self.shape or self.class_axes not in ((), (-1,)):
            raise ValueError(f"{kind} need logits with a class axis, and it must be the last.")
        indices = self.listed(f"{kind}.indices", labels.indices, "Pass dense labels as they are.")
        parts = {Key.INDICES: indices}
        if isinstance(labels, SparseLabels):
            parts[Key.VALUES] = real("SparseLabels.values", labels.values)
            if parts[Key.VALUES].shape != indices.shape:
                raise ValueError(
                    f"SparseLabels.values must have the indices' shape {indices.shape}, but has "
                    f"shape {parts[Key.VALUES].shape}."
                )
        return {name: _with_a_slot(part) for name, part in parts.items()}

    def _require_shape(self, name: str, shape: Shape, hint: str) -> None:
        if shape != self.shape:
            raise ValueError(
                f"{name} must have the predictions' shape {self.shape}, but has shape {shape}. "
                f"{hint}".strip()
            )

    def _require_one_reading(self, mask: Shape) -> None:
        """Optax lines a mask up with the last axes, and we with those of the examples."""
        axes = range(-len(self.shape), 0)
        readings = [axis for axis in axes if axis not in self.class_axes], axes[-len(mask) :]
        moved = [
            (size, b) for size, a, b in zip(mask, *readings, strict=False) if a != b and size != 1
        ]
        if moved and all(size == self.shape[axis] for size, axis in moved):
            ours, optax = (", ".join(":" if a in on else "None" for a in axes) for on in readings)
            raise ValueError(
                f"where has shape {mask}, which is ambiguous for predictions of shape "
                f"{self.shape}. Write where[{ours}] to mask examples, or where[{optax}] to mask "
                "classes as Optax does."
            )

    def _keeps_class_axes(self, array: Array) -> bool:
        return array.ndim == len(self.shape) and all(array.shape[a] == 1 for a in self.class_axes)

    def _scalar_or_last_axis(self, name: str, array: Array) -> Array:
        one_a_class = array.shape[-1:] == self.shape[-1:] and math.prod(array.shape[:-1]) == 1
        if array.ndim > max(self.rank, 1) or not (array.size == 1 or one_a_class):
            raise ValueError(
                f"{name} must be a scalar or have one value for each class, shape "
                f"{self.shape[-1:]}, but has shape {array.shape}."
            )
        return self.with_rank(array.reshape(()) if array.size == 1 else array)

    def _with_one_class_axis(self, array: Array) -> Array:
        count = len(self.class_axes)
        if count == 1 or self._is_elementwise:
            return array
        array = jnp.moveaxis(array, self.class_axes, range(-count, 0))
        examples = array.shape[: array.ndim - count]
        return array.reshape(*examples, math.prod(array.shape[len(examples) :]))


def _indices(name: str, value: Any, hint: str) -> Array:
    array = real(name, value)
    if jnp.issubdtype(array.dtype, jnp.floating) and array.itemsize < 4:
        raise TypeError(
            f"{name} must be integers, but has dtype {array.dtype}, which is too coarse to "
            f"hold class indices. {hint}"
        )
    return array


def _in_32_bits(ids: Array, axis_name: Any) -> Array:
    if ids.itemsize <= 4:  # Wrapping keeps them apart.
        return ids.astype(jnp.int32)
    return compact(ids.ravel(), as_shards(axis_name)).reshape(ids.shape)


def _with_a_slot(listed: Array) -> Array:
    """Backends expect one or more."""
    if listed.shape[-1] != 0:
        return listed
    return jnp.pad(listed.astype(int), [(0, 0)] * (listed.ndim - 1) + [(0, 1)], constant_values=-1)


def _broadcastable(name: str, array: Array, shape: Shape) -> Array:
    if 0 < array.ndim < len(shape):
        own, spare = [":"] * array.ndim, ["None"] * (len(shape) - array.ndim)
        raise ValueError(
            f"{name} has shape {array.shape}, which is ambiguous for terms of shape {shape}. "
            f"Give it their rank: {name}[{', '.join(own + spare)}] for one value a row, "
            f"{name}[{', '.join(spare + own)}] for one a column."
        )
    sizes = zip(array.shape, shape, strict=False)
    if array.ndim > len(shape) or any(n not in (1, full) for n, full in sizes):
        raise ValueError(
            f"{name} must be a scalar or broadcast to the terms' shape {shape}, "
            f"but has shape {array.shape}."
        )
    return array.reshape((1,) * (len(shape) - array.ndim) + array.shape)


def _axes(axis: Any, rank: int) -> tuple[int, ...]:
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
