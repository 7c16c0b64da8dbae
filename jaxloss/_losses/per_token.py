"""Objectives that the user writes on each token's statistics."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Unpack, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._core.formula import Formula, Operand, Role, Row, Term, Tile, unmasked
from jaxloss._core.linear_logits import LinearLogits
from jaxloss._core.numerics import log1p
from jaxloss._core.operands import INTEGERS
from jaxloss._core.options import (
    MEMORY_LIMIT,
    AxisName,
    Implementation,
    Input,
    Options,
    Statistic,
    checks_keywords,
    explains_options,
)
from jaxloss._core.softmax import Slopes, Softmax
from jaxloss._core.sparse_labels import dense
from jaxloss._losses.one_label import one_label_formula
from jaxloss._losses.softmax import apart_from_peak, excess_of, surplus
from jaxloss._pipeline import arguments
from jaxloss._pipeline.loss import compute
from jaxloss._pipeline.sealed import Sealed

# By the objective's jaxpr, which JAX caches, so that a repeated eager call compiles nothing.
_FORMULAS: weakref.WeakKeyDictionary[Any, Formula] = weakref.WeakKeyDictionary()


@explains_options
def token_loss(
    objective: Callable[..., Array],
    logits: Input | LinearLogits,
    labels: Input,
    *per_token: Input,
    statistics: Sequence[Statistic] = ("log_prob",),
    ignore_index: int | None = None,
    where: Input | None = None,
    axis_name: AxisName = None,
    **options: Unpack[Options],
) -> tuple[Array, dict[str, Array]]:
    """Any loss that is a function of each token's statistics: PPO, GRPO, an entropy bonus.

    One term is `objective(stats, *per_token)`. With a scalar reduction, `LinearLogits` take
    three matmuls for the value and both gradients.

    Args:
        objective: Written for one token, so its arguments and its result are scalars. `stats`
            is a dict of the `statistics`. Gradients reach the traced values that it closes over.
        logits: `[..., C]`.
        labels: Class indices in [0, C), `[...]` or `[..., 1]`.
        per_token: Each a scalar, or an array of the terms' rank whose size-1 axes broadcast.
        statistics: Names among `"log_prob"`, `"logsumexp"`, `"entropy"`, `"prediction"` and
            `"rank"`.
        ignore_index: Tokens with this label are masked.

    Returns:
        The terms or their reduction, and the dict of the statistics, which are differentiable.

    Examples:
        >>> def reinforce(stats, advantage):
        ...     return -advantage * stats["log_prob"]
        >>> loss, stats = jaxloss.token_loss(
        ...     reinforce, jnp.zeros((2, 4)), [3, -100], [2.0, jnp.nan], ignore_index=-100
        ... )
        >>> print(loss.round(4))
        [2.7726 0.    ]
    """
    if not callable(objective):
        raise TypeError(f"objective must be a function, but is {type(objective).__name__}.")
    names = arguments.statistic_names(statistics, get_args(Statistic.__value__))
    arrays = {
        f"per_token[{i}]": _in_its_kind(f"per_token[{i}]", v) for i, v in enumerate(per_token)
    }
    logits = arguments.converted("logits", logits)
    dtype = arguments.arithmetic_dtype(jax.tree.leaves((logits, arrays)))

    def scalar(kind: Any) -> jax.ShapeDtypeStruct:
        is_float = jnp.issubdtype(kind, jnp.floating)
        return jax.ShapeDtypeStruct((), dtype if is_float else jax.dtypes.canonicalize_dtype(kind))

    with jax.enable_x64(dtype == "float64"):
        stats = {name: scalar(jnp.int32 if name in INTEGERS else dtype) for name in names}
        types = stats, *(scalar(array.dtype) for array in arrays.values())
        traced = jax.make_jaxpr(objective)(*types)
        if [type_.shape for type_ in traced.out_avals] != [()]:
            raise ValueError(
                "objective must return one scalar for one token, but returns "
                f"{jax.eval_shape(objective, *types)}. Pass arrays over the tokens as per_token."
            )
        if any(jnp.issubdtype(jax.typeof(c).dtype, jax.dtypes.prng_key) for c in traced.consts):
            raise TypeError(
                "objective closes over a random key, which all tokens would share. Draw the "
                "noise beforehand, and pass it as per_token."
            )
        constants = {f"constant {i}": value for i, value in enumerate(traced.consts)}
        if traced not in _FORMULAS:
            _FORMULAS[traced] = _token_formula(
                traced, dtype, sorted(stats), [*arrays], [*constants]
            )
    named: dict[str, Any] = {"logits": logits, "labels": labels, "statistics": names}
    named |= {"where": where, "ignore_index": ignore_index, "axis_name": axis_name}
    return compute(_FORMULAS[traced], options, **named, **arrays, **constants)


def _in_its_kind(name: str, value: Input) -> Array:
    """Integers stay integers, because the objective may index with them."""
    array = arguments.as_array(name, value)
    if isinstance(array, np.ndarray) and np.asarray(value).dtype.kind in "iu":
        array = arguments.as_array(name, value, holds_indices=True)
    return arguments.real(name, array)


def _token_formula(
    traced: Any, dtype: np.dtype, stats: list[str], per_token: list[str], constants: list[str]
) -> Formula:
    """`traced` is the objective's closed jaxpr, and the lists name its inputs."""
    # The formula outlives this call, so it must not hold the tracers among the constants.
    count, types = len(constants), (*map(jax.typeof, traced.consts), *traced.in_avals)
    opened = jax.make_jaxpr(lambda *x: jax.core.eval_jaxpr(traced.jaxpr, x[:count], *x[count:]))
    jaxpr = opened(*types).jaxpr
    # A statistic that is only logged must not cost the backward pass anything.
    read = {id(v) for equation in jaxpr.eqns for v in equation.invars} | {id(jaxpr.outvars[0])}
    inputs = zip(stats, jaxpr.invars[count:], strict=False)
    floats = [name for name, variable in inputs if id(variable) in read and name not in INTEGERS]
    names = [*constants, *stats, *per_token]

    def of_one_token(*inputs: Array) -> Array:
        shaped = (x.reshape(t.shape).astype(t.dtype) for x, t in zip(inputs, types, strict=True))
        (term,) = jax.core.eval_jaxpr(jaxpr, [], *shaped)
        return jnp.asarray(term, dtype)[None]

    of_tokens = Sealed(of_one_token, types, jax.sharding.get_abstract_mesh())

    def objective(softmax: Softmax, **operands: Array) -> tuple[Array, Slopes]:
        given = operands | {name: softmax.statistic(name) for name in stats}

        def terms(varied: dict[str, Array]) -> Array:
            return of_tokens(softmax.rest, *((given | varied)[name] for name in names))

        value, pull_back = jax.vjp(terms, {name: given[name] for name in floats})
        (of,) = pull_back(jnp.ones_like(value))
        return value, Slopes(of.get("log_prob", 0.0), of.get("logsumexp", 0.0), of.get("entropy"))

    roles = dict.fromkeys(per_token, Role.TERM) | dict.fromkeys(constants, Role.CONSTANT)
    operands = {name: Operand(role) for name, role in roles.items()}
    return one_label_formula(
        objective, operands, has_entropy_slope="entropy" in floats, has_kernel=False
    )


@checks_keywords
def log_probs(
    logits: Input | LinearLogits,
    indices: Input,
    *,
    where: Input | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
    memory_limit: int = MEMORY_LIMIT,
) -> Array:
    """`log_softmax(logits)` at some classes of each example. It is differentiable.

    Args:
        logits: `[..., C]`.
        indices: Class indices, `[..., K]`, padded with -1.
        where: Masks examples or, if it has the rank of `logits`, classes.

    Returns:
        `[..., K]`. Padding and masked examples give 0, and a masked class gives -inf.

    Examples:
        >>> print(jaxloss.log_probs(jnp.zeros((1, 4)), [[2, -1]]).round(4))
        [[-1.3863  0.    ]]
    """
    _, found = compute(_LOG_PROBS, {"statistics": ("log_probs",)}, **locals())
    slots = jnp.shape(arguments.as_array("indices", indices))[-1]
    return found["log_probs"] if slots != 0 else found["log_probs"][..., :0]


class _Listed(NamedTuple):
    logits: Callable[[Tile], Array]  # Less their maximum.
    excess: Array
    indices: Array
    listed: Array
    counts: Array

    def statistic(self, name: str) -> Array:
        return jnp.where(self.indices >= 0, self.listed - log1p(self.excess), 0.0)


def _log_probs_forward(row: Row, indices: Array, statistics: Any) -> tuple[Array, _Listed]:
    _, (logits,) = row.centred("logits")
    excess, tile = excess_of(row.sum(lambda tile: apart_from_peak(logits(tile)))), row.at(indices)
    return jnp.zeros_like(excess), _Listed(
        logits, excess, indices, logits(tile), unmasked(tile, indices, -1) >= 0
    )


def _log_probs_rule(
    tile: Tile, cotangent: Array, saved: _Listed, log_probs: Array | float = 0.0
) -> dict[str, Array]:
    """That of a cross-entropy whose labels are minus the cotangents."""
    values, columns = jnp.where(saved.counts, -log_probs, 0.0), tile["column"]
    labels = dense(saved.indices - columns[..., :1], values, columns.shape[-1])
    mass = values.sum(-1, keepdims=True) + 0.0 * cotangent  # That is NaN for an invalid example.
    return {
        "logits": surplus(saved.logits(tile), labels, mass, saved.excess) / (1.0 + saved.excess)
    }


def _no_loss(softmax: Softmax) -> tuple[Array, Slopes]:
    return jnp.zeros_like(softmax.rest), Slopes()


_LOG_PROBS = Formula(
    _log_probs_forward,
    _log_probs_rule,
    Term.ROW,
    {
        "logits": Operand(Role.LOGITS),
        "indices": Operand(Role.LISTED),
        "statistics": Operand(Role.SETTING),
    },
    ("log_probs",),
    _no_loss,
    has_kernel=False,
)
