"""Logits given as the layer that makes them, and the operations that keep them so."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxloss._core.layer_shapes import (
    SMALL_PARTS,
    WAY_OUT,
    Varies,
    require_variation,
    split_index,
    variation,
)
from jaxloss._core.operands import Part, Shape
from jaxloss._core.records import record

# A cap of infinity, or one whose reciprocal underflows, means none. This one acts as none.
HIGHEST_CAP = 2.0**60


@record
@dataclasses.dataclass(frozen=True)
class LinearLogits:
    """A model's last layer, in place of its logits, which are then never built whole.

    It stands for `z = scale * (features @ kernel) + bias`, then `softcap * tanh(z / softcap)`,
    then `outer * z`. Every loss on logits takes it, and gives what it would give on the float32
    logits. The classes are the last axis, and an elementwise loss must reduce over them.

    It is a pytree, and has the logits' `shape`, `ndim` and `dtype`. You can index and reshape
    the examples, slice the classes, multiply, divide, add, subtract and call `astype`. Each means
    what it would on the array, or raises `TypeError`.

    Attributes:
        features: `[..., D]`.
        kernel: `[D, C]`, as in Flax's `Dense`. A tied head passes `embedding.T`, and a
            quantised one int8 or float8.
        bias: A scalar, `[C]`, or other `LinearLogits` of the same shape, such as an adapter's.
        scale: A scalar, `[C]`, or `[..., 1]` for each example.
        softcap: A scalar above 0. Infinity caps nothing.
        outer: A scalar, or `[..., 1]` for each example.
        precision: A value of `jax.default_matmul_precision`, which it then overrides.

    Examples:
        >>> logits = jaxloss.LinearLogits(jnp.ones((3, 8)), jnp.zeros((8, 1024)))
        >>> loss = jaxloss.softmax_cross_entropy_with_integer_labels(
        ...     logits[:-1, :1000] / 0.7, [3, -100], ignore_index=-100, reduction="mean"
        ... )
        >>> print(f"{loss:.4f}")
        6.9078
    """

    features: Any
    kernel: Any
    _: dataclasses.KW_ONLY
    bias: Any = None
    scale: Any = None
    softcap: Any = None
    outer: Any = None
    precision: str | None = dataclasses.field(default=None, metadata={"static": True})

    __array_ufunc__ = None  # So that a NumPy array on the left defers to the operators below.

    @property
    def shape(self) -> Shape:
        features, kernel = np.shape(self.features), np.shape(self.kernel)
        if len(kernel) != 2 or features[-1:] != kernel[:1]:
            raise ValueError(
                "features must be [..., D] and kernel [D, C], as in Flax's Dense, but they have "
                f"shapes {features} and {kernel}. For a tied head, pass embedding.T."
            )
        return features[:-1] + kernel[1:]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """float32, or float64 if a part is."""
        parts = jax.tree.leaves(self)
        wide = (p for p in parts if getattr(p, "dtype", None) == jnp.float64)
        is_wide = jax.config.jax_enable_x64 and not all(jax.typeof(p).weak_type for p in wide)
        return np.dtype(np.float64 if is_wide else np.float32)

    def astype(self, dtype: DTypeLike) -> LinearLogits:
        """The same logits: they are never rounded."""
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"LinearLogits cannot become {np.dtype(dtype)}. {WAY_OUT}")
        return self

    def reshape(self, *shape: Any) -> LinearLogits:
        """Of the examples."""
        given = jax.ShapeDtypeStruct(self.shape, self.dtype)
        new = jax.eval_shape(lambda logits: logits.reshape(*shape), given).shape
        if new[-1:] != self.shape[-1:]:
            raise TypeError(
                f"The classes of LinearLogits must stay the last axis, so {self.shape} cannot "
                f"become {new}. {WAY_OUT}"
            )
        return rearranged(self, lambda array: array.reshape(*new[:-1], array.shape[-1]))

    def materialize(self) -> Array:
        """The logits as an array."""
        tidy, dtype = rearranged(self), self.dtype
        factors = tidy.features, tidy.kernel
        if len({factor.dtype for factor in factors}) > 1:
            factors = tidy.features.astype(dtype), tidy.kernel.astype(dtype)
        products = jnp.tensordot(
            *factors, 1, precision=self.precision, preferred_element_type=dtype
        )
        bias = tidy.bias.materialize() if isinstance(tidy.bias, LinearLogits) else tidy.bias
        softcap = None if tidy.softcap is None else jnp.minimum(tidy.softcap, HIGHEST_CAP)
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return finish(products, tidy.scale, bias, softcap, tidy.outer)

    def __getitem__(self, key: Any) -> LinearLogits:
        of_examples, of_classes = split_index(key, self.ndim)
        return rearranged(self, lambda a: a[*of_examples, :], lambda a: a[..., of_classes])

    def __mul__(self, other: Any) -> LinearLogits:
        z, factor = rearranged(self), self._small("A factor", other, TypeError)
        varies = variation(np.shape(factor), z.shape)
        scales = {variation(np.shape(layer.scale), z.shape) for layer in addends(z)}
        if varies is Varies.BY_CLASS:
            if z.softcap is not None or Varies.BY_EXAMPLE in scales:
                raise TypeError(
                    "LinearLogits take a factor for each class only before a cap, and before a "
                    f"factor for each example. {WAY_OUT}"
                )
            return _scaled(z, factor)
        if z.softcap is not None and isinstance(factor, float) and 0 < factor < math.inf:
            return dataclasses.replace(_scaled(z, factor), softcap=z.softcap * factor)
        # Neither a bias nor a scale can vary along both the examples and the classes.
        is_taken = Varies.BY_CLASS in scales or list(addends(z))[-1].bias is not None
        if _is_closed(z) or (varies is Varies.BY_EXAMPLE and is_taken):
            return dataclasses.replace(z, outer=_product(z.outer, factor))
        return _scaled(z, factor)

    def __add__(self, other: Any) -> LinearLogits:
        z = rearranged(self)
        if isinstance(other, LinearLogits):
            require_addend(other, z.shape, TypeError)
        else:
            other = self._small("A term", other, TypeError, Varies.BY_CLASS)
        require_addend(z, z.shape, TypeError)
        return dataclasses.replace(z, bias=other if z.bias is None else z.bias + other)

    __rmul__, __radd__ = __mul__, __add__

    def __truediv__(self, other: Any) -> LinearLogits:
        divisor = self._small("A divisor", other, TypeError)
        return self * (math.inf if isinstance(divisor, float) and not divisor else 1 / divisor)

    def __neg__(self) -> LinearLogits:
        return self * -1.0

    def __sub__(self, other: Any) -> LinearLogits:
        is_layer = isinstance(other, LinearLogits)
        return self + -(other if is_layer else self._small("A term", other, TypeError))

    def __rsub__(self, other: Any) -> LinearLogits:
        return -self + other

    def __eq__(self, other: Any) -> bool:
        if isinstance(other, LinearLogits):
            return vars(self) == vars(other)
        # JAX compares a pytree of `in_axes` with 0.
        if np.ndim(self.kernel) and isinstance(other, numbers.Number | np.ndarray | Array):
            self._refuse()
        return False

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Array, name):
            raise AttributeError(f"LinearLogits have no attribute {name!r}.")
        raise _NotOfALayer(f"LinearLogits have no {name}. {WAY_OUT}")

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"LinearLogits are not an array. {WAY_OUT}")

    __array__ = __iter__ = __bool__ = _refuse

    def _small(self, name: str, value: Any, error: type[Exception], *ways: Varies) -> Any:
        """A float, or an array in the logits' dtype: `[]`, `[C]`, or `[..., 1]` in full."""
        if isinstance(value, numbers.Real) and not isinstance(value, np.generic):
            return float(value)
        if isinstance(value, LinearLogits):
            raise error(f"{name} cannot be LinearLogits. {WAY_OUT}")
        array = jnp.asarray(value)
        varies = require_variation(name, array, self.shape, error, *ways)
        array = array.astype(np.float64 if array.dtype == jnp.float64 else self.dtype)
        if varies is Varies.BY_EXAMPLE:
            return jnp.broadcast_to(array, (*self.shape[:-1], 1))
        return array.ravel() if varies is Varies.BY_CLASS else array.reshape(())


class _NotOfALayer(TypeError, AttributeError):
    """An array's method. To `hasattr` it must look missing."""


def require_addend(layer: LinearLogits, shape: Shape, error: type[Exception]) -> None:
    if layer.shape != shape:
        raise error(f"LinearLogits of shapes {shape} and {layer.shape} cannot be added.")
    if _is_closed(layer):
        step = "a cap" if layer.softcap is not None else "an outer factor"
        raise error(f"LinearLogits take no sum after {step}. Add first. {WAY_OUT}")


def addends(layer: LinearLogits) -> Iterator[LinearLogits]:
    """The layers whose products add up. The last has the bias."""
    yield layer
    if isinstance(layer.bias, LinearLogits):
        yield from addends(layer.bias)


def rearranged(
    layer: LinearLogits,
    of_examples: Callable[[Array], Array] = lambda array: array,
    of_classes: Callable[[Array], Array] = lambda array: array,
) -> LinearLogits:
    """Applies one function to each `[..., X]` of the examples, and one to each `[..., C]`."""

    def small(part: Part) -> Any:
        if (value := getattr(layer, part)) is None:
            return None
        if part is Part.BIAS and isinstance(value, LinearLogits):
            require_addend(value, layer.shape, ValueError)
            return rearranged(value, of_examples, of_classes)
        value = layer._small(part, value, ValueError, *SMALL_PARTS[part])
        if np.ndim(value) == 0:
            return value
        return of_classes(value) if value.ndim == 1 else of_examples(value)

    parts = {part.value: small(part) for part in SMALL_PARTS}
    features, kernel = jnp.asarray(layer.features), jnp.asarray(layer.kernel)
    return LinearLogits(
        of_examples(features), of_classes(kernel), **parts, precision=layer.precision
    )


def tanh_of(layer: LinearLogits) -> LinearLogits:
    if _is_closed(layer):
        raise TypeError("LinearLogits take one cap, before any outer factor.")
    return dataclasses.replace(layer, softcap=1.0)


def finish(
    products: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    softcap: Array | None = None,
    outer: Array | None = None,
    tanh: Callable[[Array], Array] = jnp.tanh,
) -> Array:
    """The logits, from `features @ kernel`."""
    logits = products if scale is None else scale * products
    logits = logits if bias is None else logits + bias
    logits = logits if softcap is None else softcap * tanh(logits * (1 / softcap))
    return logits if outer is None else outer * logits


def cap_slope(logits: Array, softcap: Array | None, outer: Array | None) -> Array | float:
    """Of the finished `logits` in the sum that they were made from."""
    if softcap is None:
        return 1.0 if outer is None else outer
    height = softcap if outer is None else softcap * jnp.where(outer == 0, 1.0, outer)
    saturation = logits * (1 / height)
    slope = 1.0 - saturation * saturation
    return slope if outer is None else outer * slope


def _is_closed(layer: LinearLogits) -> bool:
    """Whether something has followed the sum."""
    return layer.softcap is not None or layer.outer is not None


def _scaled(layer: LinearLogits, factor: Any) -> LinearLogits:
    """With `factor` inside any cap."""
    bias = None if layer.bias is None else layer.bias * factor
    return dataclasses.replace(layer, scale=_product(layer.scale, factor), bias=bias)


def _product(held: Any, factor: Any) -> Any:
    product = factor if held is None else held * factor
    return None if isinstance(product, float) and product == 1 else product
