"""What each primitive that may follow the last matmul means for `LinearLogits`.

Those always have their classes last. The traced program may have them on another axis: `vmap` of
`weight @ x` has them first.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._core.linear_logits import LinearLogits, rearranged, tanh_of
from jaxloss._pipeline.internals import Equation, is_literal


class Operation(NamedTuple):
    # Given the result's class axis, that of each input that may be logits, by its place.
    class_axes: Callable[[Equation, int], dict[int, int]]
    # Given the equation, the result's class axis and the inputs.
    replay: Callable[..., LinearLogits]


def _elementwise(function: Callable[..., LinearLogits]) -> Operation:
    def class_axes(equation: Equation, axis: int) -> dict[int, int]:
        result, *inputs = (variable.aval for variable in (*equation.outvars, *equation.invars))
        if not all(jnp.issubdtype(type_.dtype, jnp.floating) for type_ in (result, *inputs)):
            return {}
        return {place: axis for place, type_ in enumerate(inputs) if type_.shape == result.shape}

    def replay(equation: Equation, axis: int, *values: Any) -> LinearLogits:
        def classes_last(variable: Any, value: Any) -> Any:
            if isinstance(value, LinearLogits):
                return value
            if np.ndim(value):
                return jnp.moveaxis(value, axis, -1)
            return float(value) if is_literal(variable) else value  # A number costs less later.

        return function(*map(classes_last, equation.invars, values))

    return Operation(class_axes, replay)


def _of_examples(
    class_axis: Callable[[Equation, int], int | None], function: Callable[..., Array]
) -> Operation:
    """An operation that leaves the classes whole, and so can take features in their place.

    `function` gets the equation, its input's class axis, the shape to give, and the inputs.
    """

    def class_axes(equation: Equation, axis: int) -> dict[int, int]:
        given, result = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
        before = class_axis(equation, axis)
        return {0: before} if before is not None and given[before] == result[axis] else {}

    def replay(equation: Equation, axis: int, logits: LinearLogits, *rest: Array) -> LinearLogits:
        before = class_axes(equation, axis)[0]

        def moved(array: Array) -> Array:
            shape = list(equation.outvars[0].aval.shape)
            shape[axis] = array.shape[-1]
            found = function(equation, before, shape, jnp.moveaxis(array, -1, before), *rest)
            return jnp.moveaxis(found, axis, -1)

        return rearranged(logits, moved)

    return Operation(class_axes, replay)


def _sliced(slices: Callable[[Equation], list[slice]]) -> Operation:
    def replay(equation: Equation, axis: int, logits: LinearLogits) -> LinearLogits:
        of_examples = slices(equation)
        of_classes = of_examples.pop(axis)
        return logits[*of_examples, of_classes]

    return Operation(lambda _, axis: {0: axis}, replay)


def _slices(equation: Equation) -> list[slice]:
    starts, stops = equation.params["start_indices"], equation.params["limit_indices"]
    return list(map(slice, starts, stops, equation.params["strides"] or [1] * len(starts)))


def _reversals(equation: Equation) -> list[slice]:
    axes = range(equation.outvars[0].aval.ndim)
    return [slice(None, None, -1 if a in equation.params["dimensions"] else 1) for a in axes]


def _reshaped_from(equation: Equation, axis: int) -> int | None:
    """The axis of the same size that has as many entries before it."""
    given, result = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
    wanted = math.prod(result[:axis]), result[axis]
    axes = (a for a, size in enumerate(given) if (math.prod(given[:a]), size) == wanted)
    also_transposes = equation.primitive is lax.reshape_p and equation.params["dimensions"]
    return None if also_transposes else next(axes, None)


def _broadcast_from(equation: Equation, axis: int) -> int | None:
    axes = equation.params["broadcast_dimensions"]
    return axes.index(axis) if axis in axes else None


def _gathered_from(equation: Equation, axis: int) -> int | None:
    numbers, fill = equation.params["dimension_numbers"], equation.params["fill_value"]
    # Features of NaN give logits of NaN, but no other value carries over.
    if axis not in numbers.offset_dims or not (fill is None or math.isnan(fill)):
        return None
    gone = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    kept = [a for a in range(equation.invars[0].aval.ndim) if a not in gone]
    return kept[numbers.offset_dims.index(axis)]


def _windows(equation: Equation, axis: int, _: Any, array: Array, *indices: Array) -> Array:
    sizes = list(equation.params["slice_sizes"])
    sizes[axis] = array.shape[axis]
    return equation.primitive.bind(array, *indices, **equation.params | {"slice_sizes": (*sizes,)})


_UNCHANGED = _elementwise(lambda logits: logits)
_RESHAPE = _of_examples(_reshaped_from, lambda _, __, shape, array: array.reshape(shape))
OPERATIONS = {
    "add": _elementwise(operator.add),
    "sub": _elementwise(operator.sub),
    "mul": _elementwise(operator.mul),
    "div": _elementwise(operator.truediv),
    "neg": _elementwise(operator.neg),
    "tanh": _elementwise(tanh_of),
    "stop_gradient": _elementwise(lax.stop_gradient),
    # These say how to round, place or save logits, which no longer exist.
    **dict.fromkeys(
        ["convert_element_type", "sharding_constraint", "reshard", "copy", "name"], _UNCHANGED
    ),
    "slice": _sliced(_slices),
    "rev": _sliced(_reversals),
    "reshape": _RESHAPE,
    "squeeze": _RESHAPE,
    "transpose": _of_examples(
        lambda equation, axis: equation.params["permutation"][axis],
        lambda equation, _, __, array: array.transpose(equation.params["permutation"]),
    ),
    "broadcast_in_dim": _of_examples(
        _broadcast_from,
        lambda equation, _, shape, array: lax.broadcast_in_dim(
            array, shape, equation.params["broadcast_dimensions"]
        ),
    ),
    "dynamic_slice": _of_examples(lambda _, axis: axis, _windows),
    "gather": _of_examples(_gathered_from, _windows),
}
