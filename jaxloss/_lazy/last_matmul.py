"""Reads `LinearLogits` from a `dot_general`, and from any steps that dequantised its kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._core.linear_logits import LinearLogits
from jaxloss._core.operands import is_quantised
from jaxloss._pipeline.internals import Equation, is_literal


class _Kernel(NamedTuple):
    """A variable with its class axis, and those that its columns are multiplied or divided by."""

    values: Any
    axis: int
    factors: tuple[Any, ...] = ()
    divisors: tuple[Any, ...] = ()


def opened(
    dot: Equation, axis: int, makers: dict[Any, Equation]
) -> tuple[Callable[..., LinearLogits], Sequence[Any]]:
    """A function and its inputs, for a result that has its classes on `axis`."""
    contracted, (mapped, _) = dot.params["dimension_numbers"]
    free = [
        [a for a in range(factor.aval.ndim) if a not in axes]
        for factor, axes in zip(dot.invars, contracted, strict=True)
    ]
    side = int(axis >= len(free[0]))
    if mapped or len(free[side]) != 1:
        raise TypeError(
            "lazy_logits needs all examples to share one kernel with one axis of classes, but the "
            f"last matmul has factors {dot.invars[0].aval.shape} and {dot.invars[1].aval.shape}."
        )
    whole = _Kernel(dot.invars[side], free[side][0])
    kernel = _before_widening(whole, makers) or whole
    depth_axes = contracted[side] if kernel is whole else (1 - kernel.axis,)

    def layer(features: Array, matrix: Array, *scales: Array) -> LinearLogits:
        features = jnp.transpose(features, (*free[1 - side], *contracted[1 - side]))
        matrix = jnp.transpose(matrix, (*depth_axes, kernel.axis))
        depth, examples = math.prod(matrix.shape[:-1]), features.shape[: len(free[1 - side])]
        factors = features.reshape(*examples, depth), matrix.reshape(depth, matrix.shape[-1])
        logits = LinearLogits(*factors, precision=_precision(dot))
        for place, scale in enumerate(map(jnp.ravel, scales)):
            logits = logits * scale if place < len(kernel.factors) else logits / scale
        return logits

    return layer, [dot.invars[1 - side], kernel.values, *kernel.factors, *kernel.divisors]


def _before_widening(kernel: _Kernel, makers: dict[Any, Equation]) -> _Kernel | None:
    """The quantised matrix that `kernel` was made from, with at most a scale for each class."""
    type_ = kernel.values.aval
    if type_.ndim != 2 or is_quantised(type_):
        return kernel if type_.ndim == 2 else None
    if is_literal(kernel.values) or not (maker := makers.get(kernel.values)):
        return None
    name, inputs = maker.primitive.name, maker.invars
    if name == "transpose":
        kernel = kernel._replace(axis=maker.params["permutation"][kernel.axis])
    elif name in ("mul", "div"):
        inputs = inputs if name == "div" or inputs[0].aval.shape == type_.shape else inputs[::-1]
        matrix, scale = (variable.aval.shape for variable in inputs)
        if matrix != type_.shape or (scale and scale[1 - kernel.axis] != 1):
            return None
        if name == "mul":
            kernel = kernel._replace(factors=(*kernel.factors, inputs[1]))
        else:
            kernel = kernel._replace(divisors=(*kernel.divisors, inputs[1]))
    elif name != "convert_element_type" or not jnp.issubdtype(type_.dtype, jnp.floating):
        return None
    return _before_widening(kernel._replace(values=inputs[0]), makers)


def _precision(dot: Equation) -> str | None:
    match dot.params["precision"]:
        case None:
            return None
        case lax.DotAlgorithmPreset() as preset:
            return preset.name
        case (lax.Precision(), lax.Precision()) as pair:
            return max(pair, key=lambda precision: precision.value).name.lower()
    raise TypeError("They take a Precision or a DotAlgorithmPreset, but no other algorithm.")
