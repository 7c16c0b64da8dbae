"""Turns a loss's arguments into a job: the options that all losses share are applied here."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxloss import _mesh, _positives, _reduction
from jaxloss._inputs import arrays, values
from jaxloss._job import Job, Operands
from jaxloss._run import run


class Terms:
    """Collects the operands of one call, checks them, and reduces the terms they give."""

    def __init__(self, predictions: Array, reduction: str, implementation: str | None):
        values.require_choice("reduction", reduction, _reduction.REDUCTIONS)
        self.operands: Operands = {"predictions": predictions}
        self.findings: values.Findings = {}
        self._batch = predictions.shape[0] if predictions.ndim else 1
        self._reduction, self._implementation = reduction, implementation

    @property
    def shape(self) -> arrays.Shape:
        return self.operands["predictions"].shape

    def check(self, name: str, value: Array, domain: values.Domain) -> None:
        """Notes any unmasked value outside `domain`. The formula makes such a term NaN."""
        self.findings |= values.find(name, value, domain, self._kept(value))

    def add_option(self, key: str, name: str, value: Array, domain: values.Domain) -> None:
        """Adds a small operand, which turns every term it touches NaN if it is invalid."""
        value = value.astype(arrays.arithmetic_dtype([value, *self.operands.values()]))
        value, findings = values.poisoned(name, value, domain)
        self.findings |= findings
        self.operands[key] = arrays.with_rank(value, len(self.shape))

    def add_scalar(self, key: str, name: str, value: Any, domain: values.Domain) -> None:
        if value is not None:
            self.add_option(key, name, arrays.scalar(name, value), domain)

    def _kept(self, value: Array) -> Array | None:
        return self.operands.get("where")

    def _run(
        self,
        formula: Callable[..., Any],
        normalizer: Any,
        *,
        terms: arrays.Shape,
        reduced: tuple[int, ...],
        sum_axes: tuple[int, ...],
        class_axis: int | None = None,
        class_shards: tuple[str, ...] = (),
    ) -> tuple[Array, values.Findings]:
        operands = dict(self.operands)
        dtype = arrays.arithmetic_dtype(operands.values())
        # With x64 enabled, Python scalars and lists of ints arrive in 64 bits.
        operands = {k: arrays.narrowed(v, dtype) for k, v in operands.items()}
        keep = operands.get("where")
        scale = _reduction.scale(
            self._reduction,
            normalizer,
            batch=self._batch,
            terms=terms,
            axes=reduced,
            keep=keep,
            dtype=dtype,
        )
        if scale is not None:
            operands["scale"] = scale
        if "weights" in operands and operands["weights"].dtype == jnp.bool_:
            operands["weights"] = operands["weights"].astype(jnp.int8)
        if class_axis is None and "class_mask" in operands:
            operands["where"] = operands["where"] & operands.pop("class_mask")

        job = Job(formula, dtype, sum_axes, class_axis, class_shards, self._implementation)
        loss = run(job, operands)
        if keep is not None and self._reduction == "none":
            # The select also stops a NaN cotangent, as from sqrt(0), at a masked term.
            loss = jnp.where(keep, loss, 0.0)
        return loss.squeeze(sum_axes), self.findings


class ElementTerms(Terms):
    """One term for each element of the predictions."""

    def __init__(
        self,
        predictions: Array,
        labels: Any,
        *,
        reduction: str,
        weights: Any,
        where: Any,
        normalizer: Any,
        axis: Any,
        implementation: str | None,
        takes_positives: bool = False,
        unscaled: Array | None = None,
    ):
        super().__init__(predictions, reduction, implementation)
        if unscaled is not None:
            self.operands["unscaled"] = arrays.with_rank(unscaled, len(self.shape))
        self._normalizer = normalizer
        # Like NumPy, take the last axis of a scalar to be no axis.
        axes = () if not self.shape and axis == -1 else arrays.axes(axis, len(self.shape))
        self._axes = () if reduction == "none" else axes
        if weights is not None:
            weights = arrays.real("weights", weights)
            self.operands["weights"] = arrays.per_term("weights", weights, self.shape)
        if where is not None:
            self.operands["where"] = arrays.per_term("where", arrays.mask(where), self.shape)
        if takes_positives and isinstance(labels, _positives.Positives):
            self._add_positives(labels)
        else:
            self._add_labels(arrays.real("labels", labels))

    def reduce(self, formula: Callable[..., Any]) -> tuple[Array, values.Findings]:
        axes = self._axes
        return self._run(formula, self._normalizer, terms=self.shape, reduced=axes, sum_axes=axes)

    def _add_labels(self, labels: Array) -> None:
        if labels.ndim:
            hint = "Labels never broadcast, unless they are a scalar."
            arrays.same_shape("labels", labels, self.shape, hint)
        self.operands["labels"] = labels = arrays.with_rank(labels, len(self.shape))
        self.check("labels", labels, values.BINARY_LABEL)

    def _add_positives(self, labels: _positives.Positives) -> None:
        if not self.shape:
            raise ValueError("Positives need logits with a class axis, but these are a scalar.")
        keep = self.operands.get("where")
        keep = None if keep is None else keep.any(-1, keepdims=True)
        indices, validity, findings = values.positives(labels, self.shape, keep)
        self.operands |= {"positives": indices, "poison": validity}
        self.findings |= findings


class ClassTerms(Terms):
    """One term for each example: all the classes along `axis`."""

    def __init__(
        self,
        predictions: Array,
        *,
        reduction: str,
        weights: Any,
        where: Any,
        normalizer: Any,
        axis: Any,
        axis_name: Any,
        implementation: str | None,
    ):
        super().__init__(predictions, reduction, implementation)
        self._normalizer, self._given_shape = normalizer, predictions.shape
        self._given_axes = axes = arrays.axes(axis, predictions.ndim)
        rank = predictions.ndim
        self._term_shape = tuple(n for a, n in enumerate(self.shape) if a - rank not in axes)
        # One class axis stays where it is. Several, or none, become one at the end.
        self._axis = axes[0] if len(axes) == 1 else -1
        self.operands["predictions"] = self._one_class_axis(predictions)

        self._shards = _mesh.axis_names(axis_name)
        if not set(self._shards) <= _mesh.varying_axes(predictions):
            raise ValueError(
                f"axis_name is {axis_name!r}, but the predictions are not split over it. Call this "
                "inside jax.shard_map, with check_vma on and the class axis split over that name."
            )
        self._classes = self.shape[self._axis] * math.prod(map(lax.axis_size, self._shards))
        if weights is not None:
            self.operands["weights"] = self._per_term("weights", arrays.real("weights", weights))
        if where is not None:
            self._add_mask(arrays.mask(where))

    def add_dense(self, key: str, name: str, value: Any, hint: str = "") -> Array:
        self.operands[key] = self._one_class_axis(
            arrays.same_shape(name, value, self._given_shape, hint)
        )
        return self.operands[key]

    def add_indices(self, labels: Any, ignore_index: int | None, hint: str) -> None:
        labels = arrays.indices("labels", labels, hint)
        if labels.shape not in (self._term_shape, (*self._term_shape, 1)):
            raise ValueError(
                f"labels must have shape {self._term_shape}, one index for each example of the "
                f"predictions {self._given_shape}, but has shape {labels.shape}. {hint}"
            )
        if self._classes == 0:
            raise ValueError(f"The predictions have no class to index: shape {self._given_shape}.")
        labels = self._per_term("labels", labels.reshape(self._term_shape))
        self.operands["indices"] = labels
        if ignore_index is not None:
            if not isinstance(ignore_index, numbers.Integral):
                raise TypeError(f"ignore_index must be an int or None, but is {ignore_index!r}.")
            counted = labels != int(ignore_index)
            self.operands["where"] = counted & self.operands.get("where", True)
        self.check("labels", labels, values.class_index(self._classes))

    def add_class_weights(self, class_weights: Any) -> None:
        if class_weights is None:
            return
        array = arrays.real("class_weights", class_weights)
        width = self.shape[self._axis]
        given = tuple(self._given_shape[axis] for axis in self._given_axes)
        if array.shape not in (given, (width,)):
            raise ValueError(
                f"class_weights must have one value for each class, shape {given}, "
                f"but has shape {array.shape}."
            )
        shape = [1] * len(self.shape)
        shape[self._axis] = width
        array = array.astype(arrays.arithmetic_dtype([array]))
        self.operands["class_weights"] = array.reshape(shape)

    def reduce(self, formula: Callable[..., Any], *, row: bool) -> tuple[Array, values.Findings]:
        """`formula` takes a `Row`, or else works on elements that are then summed."""
        terms = list(self.shape)
        terms[self._axis] = 1
        every_axis = tuple(range(-len(terms), 0))
        sum_axes = (self._axis,) if self._reduction == "none" else every_axis
        return self._run(
            formula,
            self._normalizer,
            terms=tuple(terms),
            reduced=every_axis,
            sum_axes=sum_axes,
            class_axis=self._axis if row else None,
            class_shards=self._shards,
        )

    def _kept(self, value: Array) -> Array | None:
        if "class_mask" in self.operands and value.shape == self.shape:
            return self.operands["where"] & self.operands["class_mask"]
        return self.operands.get("where")

    def _one_class_axis(self, array: Array) -> Array:
        count = len(self._given_axes)
        if count == 1:
            return array
        array = jnp.moveaxis(array, self._given_axes, range(-count, 0))
        examples = array.shape[: array.ndim - count]
        return array.reshape(*examples, math.prod(array.shape[len(examples) :]))

    def _per_term(self, name: str, array: Array) -> Array:
        return jnp.expand_dims(arrays.per_term(name, array, self._term_shape), self._axis)

    def _add_mask(self, mask: Array) -> None:
        if mask.ndim != len(self._given_shape) or not self._given_axes:
            self.operands["where"] = self._per_term("where", mask)
            return
        mask = arrays.per_term("where", mask, self._given_shape)
        if all(mask.shape[axis] == 1 for axis in self._given_axes) and not self._shards:
            self.operands["where"] = self._one_class_axis(mask)
            return
        shape = list(mask.shape)
        for axis in self._given_axes:
            shape[axis] = self._given_shape[axis]
        mask = self._one_class_axis(jnp.broadcast_to(mask, shape))
        self.operands["class_mask"] = mask
        any_left = mask.any(self._axis, keepdims=True)
        self.operands["where"] = lax.psum(any_left, self._shards) > 0 if self._shards else any_left
