"""Sorts what the user passed into arrays to trace and values that shape the program."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._core.formula import Formula, Role, Term
from jaxloss._core.job import Hints
from jaxloss._core.linear_logits import LinearLogits
from jaxloss._core.operands import MATRICES, Key, Part
from jaxloss._core.options import MEMORY_LIMIT, Reduction
from jaxloss._core.sparse_labels import Positives, SparseLabels
from jaxloss._pipeline.internals import is_fusable, is_transposed

_INT32 = np.iinfo(np.int32)


@dataclasses.dataclass(frozen=True)
class Request:
    """The static part of a call. Each different one is compiled anew."""

    formula: Formula
    settings: tuple[tuple[str, Any], ...]
    hints: Hints
    axis: Any
    reduction: str = "none"
    implementation: str | None = None
    ignore_index: int | None = None
    # The mesh axes that split the classes, or that split examples and classes alike.
    axis_name: Any = None
    ring_name: Any = None
    memory_limit: int = MEMORY_LIMIT


_STATIC = frozenset(field.name for field in dataclasses.fields(Request))


def sort(
    formula: Formula, options: Mapping[str, Any], arguments: dict[str, Any]
) -> tuple[Request, dict[str, Any]]:
    static: dict[str, Any] = {"axis": None if formula.term is Term.ELEMENT else -1}
    settings, arrays = [], {}
    for name, value in {**arguments, **options}.items():
        operand = formula.operands.get(name)
        if name in _STATIC:
            static[name] = _hashable(name, value)
        elif operand and operand.role is Role.SETTING:
            if (value := _hashable(name, value)) != operand.neutral:
                settings.append((name, value))
        elif operand and operand.role in (Role.CLASS, Role.SCALAR) and _is_number(value):
            # A plain number is checked at once, even under `jit`.
            if operand.domain and not operand.domain.contains(value):
                raise ValueError(operand.domain.message(name).format(value))
            if value in operand.settings:
                settings.append((name, int(value)))
            elif value != operand.neutral:
                arrays[name] = float(value)
        elif name == Key.CLASS_IDS and value is not None:
            arrays[name] = as_ids(name, value)
        elif value is not None or (operand and operand.role not in (Role.CLASS, Role.SCALAR)):
            is_index = bool(operand and operand.role in (Role.EXAMPLE, Role.LISTED))
            arrays[name] = converted(name, value, is_index or name == Key.EXCLUDE)
    predictions = arrays[formula.predictions]
    is_tied = isinstance(predictions, LinearLogits) and is_transposed(predictions.kernel)
    hints = Hints(is_fusable(predictions), is_tied)
    request = Request(formula, tuple(settings), hints, **static)
    require_choice("reduction", request.reduction, get_args(Reduction.__value__))
    statistic_names(dict(settings).get("statistics", ()), formula.statistics)
    if not isinstance(request.ignore_index, numbers.Integral | None):
        raise TypeError(f"ignore_index must be an int or None, but is {request.ignore_index!r}.")
    if not isinstance(request.memory_limit, numbers.Real):
        raise TypeError(f"memory_limit must be a number of bytes, but is {request.memory_limit!r}.")
    if not 2**20 <= request.memory_limit < math.inf:
        raise ValueError(
            "memory_limit is in bytes, and must be finite and at least 1 MiB (2**20), but is "
            f"{request.memory_limit}."
        )
    return request, arrays


def statistic_names(statistics: Any, choices: tuple[str, ...]) -> tuple[str, ...]:
    if not isinstance(statistics, tuple | list):
        raise TypeError(f"statistics must be a tuple of names, such as ({statistics!r},).")
    for name in statistics:
        require_choice("Each of statistics", name, choices)
    return tuple(statistics)


def require_choice(name: str, value: Any, choices: tuple) -> None:
    if value not in choices:
        raise ValueError(
            f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}."
        )


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real)


def _hashable(name: str, value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be a Python value, not a traced array; mark it static.")
    if isinstance(value, jax.Array | np.ndarray):
        value = value.tolist()
    return tuple(value) if isinstance(value, list) else value


def converted(name: str, value: Any, holds_indices: bool = False) -> Any:
    if isinstance(value, Positives):
        return Positives(as_array("Positives.indices", value.indices, holds_indices=True))
    if isinstance(value, SparseLabels):
        indices = as_array("SparseLabels.indices", value.indices, holds_indices=True)
        return SparseLabels(indices, as_array("SparseLabels.values", value.values))
    if isinstance(value, LinearLogits):
        parts = {part.value: getattr(value, part) for part in Part}
        given = {
            part: (converted if part == Part.BIAS else as_array)(part, array)
            for part, array in parts.items()
            if array is not None or part in MATRICES
        }
        return dataclasses.replace(value, **given)
    return as_array(name, value, holds_indices)


def as_array(name: str, value: Any, holds_indices: bool = False) -> Any:
    """What `jit` can take: it would see a list as a pytree, and wrap a large integer."""
    if isinstance(value, jax.Array | float) or (isinstance(value, int) and abs(value) < 2**31):
        return value
    if value is None or isinstance(value, Positives | SparseLabels | LinearLogits):
        got = "None" if value is None else type(value).__name__
        raise TypeError(f"{name} must be an array, but got {got}.")
    try:
        # Lists, and the variables of Flax and Keras, may hold tracers.
        if any(
            isinstance(x, jax.Array) or hasattr(x, "__jax_array__") for x in jax.tree.leaves(value)
        ):
            return jnp.asarray(value)
        array = np.asarray(value)
        jax.typeof(array)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a rectangular array of numbers, but this "
            f"{type(value).__name__} is not: {error}"
        ) from error
    if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return array
    # JAX is about to cut this to 32 bits. An index must stay invalid, and a count stay large.
    if holds_indices and array.dtype.kind in "iuf":
        is_whole = array == np.floor(array)
        if is_whole.all():
            return array.astype(np.float64).clip(_INT32.min, _INT32.max).astype(np.int32)
        return np.where(is_whole | (np.float32(array) % 1 != 0), array, np.nan)
    return array.astype(np.float32) if array.dtype.kind in "iu" else array


def as_ids(name: str, value: Any) -> Any:
    """Integers that only have to stay equal or unequal. JAX would cut 64-bit hashes short."""
    on_host = not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    if on_host and (given := np.asarray(value)).dtype.kind in "iu":
        value = given.astype(np.int32)
        if (value != given).any():
            value = np.unique(given, return_inverse=True)[1].astype(np.int32)
    ids = as_array(name, value)
    if not jnp.issubdtype(jnp.result_type(ids), jnp.integer):
        raise TypeError(f"{name} must be integers, but has dtype {jnp.result_type(ids)}.")
    return ids


def real(name: str, value: Any) -> Array:
    if isinstance(value, Positives):
        raise TypeError(f"{name} got Positives, which only the sigmoid losses take as labels.")
    if isinstance(value, SparseLabels):
        raise TypeError(
            f"{name} got SparseLabels, which only softmax_cross_entropy takes as labels."
        )
    if isinstance(value, LinearLogits):
        raise TypeError(f"{name} got LinearLogits, which can stand only for logits.")
    array = jnp.asarray(value)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real, but has dtype {array.dtype}.")
    return array


def floats(name: str, value: Any) -> Array:
    array = real(name, value)
    if array.dtype == jnp.bool_:
        raise TypeError(
            f"{name} must be floating-point, but has dtype bool. The predictions come first."
        )
    # The cast also settles a Python float on JAX's default width.
    return array.astype(array.dtype if jnp.issubdtype(array.dtype, jnp.floating) else float)


def scalar(name: str, value: Any) -> Array:
    array = real(name, value)
    if array.size != 1:
        raise ValueError(f"{name} must be a scalar, but has shape {array.shape}.")
    return array.reshape(())


def arithmetic_dtype(arrays: Iterable[Array]) -> np.dtype:
    """float32, or float64 if an array is. A Python scalar has no say."""
    wide = any(t.dtype == jnp.float64 and not t.weak_type for t in map(jax.typeof, arrays))
    return np.dtype(np.float64 if wide else np.float32)
