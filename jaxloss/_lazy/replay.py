"""Runs a jaxpr, with `LinearLogits` for every value between the last matmul and the logits.

A pass from the end finds those values, and the axis on which each has its classes: that decides
which factor of the matmul is the kernel. A pass from the start then runs the equations.
"""

import enum
import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxloss._core.linear_logits import LinearLogits
from jaxloss._lazy import last_matmul
from jaxloss._lazy.operations import OPERATIONS
from jaxloss._pipeline.internals import Equation, Jaxpr, evaluated, is_literal, written_as


class Plain(enum.Enum):
    ARRAY = "an ordinary array"


# What a value is needed as. A number is the class axis of logits, and None is not needed.
type Use = int | Plain | None


class _Step(NamedTuple):
    run: Callable[..., Sequence[Any]]
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    # The inputs that no later step reads. An eager call must not hold every activation.
    spent: Sequence[Any]


# So that a model under `jit` is compiled once, also if it is called eagerly.
_COMPILED: weakref.WeakKeyDictionary[Jaxpr, dict[tuple, Callable]] = weakref.WeakKeyDictionary()


def with_lazy_first_result(jaxpr: Jaxpr) -> list[Any]:
    logits, *others = jaxpr.outvars
    results = _run(jaxpr, (logits.aval.ndim - 1, *[Plain.ARRAY] * len(others)))
    if not isinstance(results[0], LinearLogits):
        last = next((e for e in jaxpr.eqns if any(v is logits for v in e.outvars)), None)
        raise (
            _unknown(jaxpr, last) if last else TypeError("lazy_logits found no matmul to stop at.")
        )
    return results


def _run(jaxpr: Jaxpr, wanted: tuple[Use, ...], *arguments: Any) -> list[Any]:
    steps, _ = _planned(jaxpr, wanted)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *arguments], strict=True))

    def read(variable: Any) -> Any:
        return variable.val if is_literal(variable) else values.get(variable)

    for step in steps:
        values.update(zip(step.outputs, step.run(*map(read, step.inputs)), strict=True))
        for variable in step.spent:
            del values[variable]
    results = [None if u is None else read(v) for v, u in zip(jaxpr.outvars, wanted, strict=True)]
    for result, use in zip(results, wanted, strict=True):
        if use is Plain.ARRAY and isinstance(result, LinearLogits):
            raise _used_twice("another result")
    return results


def _planned(jaxpr: Jaxpr, wanted: tuple[Use, ...]) -> tuple[list[_Step], list[Use]]:
    """The steps, and what each argument is needed as."""
    uses: dict[Any, Use] = {}
    makers = {variable: equation for equation in jaxpr.eqns for variable in equation.outvars}

    def need(variables: Sequence[Any], kinds: Sequence[Use]) -> list[Any]:
        """Gives those that were not needed yet."""
        fresh = []
        for variable, use in zip(variables, kinds, strict=True):
            if use is None or is_literal(variable):
                continue
            known = uses.get(variable)
            if isinstance(known, int) and isinstance(use, int) and known != use:
                raise _used_twice("a transposed form")
            fresh += [variable] * (known is None)
            uses[variable] = known if isinstance(known, int) else use
        return fresh

    need(jaxpr.outvars, wanted)
    steps = []
    for equation in reversed(jaxpr.eqns):
        results = tuple(uses.get(variable) for variable in equation.outvars)
        if equation.effects or any(use is not None for use in results):
            run, inputs, kinds = _step(jaxpr, equation, results, makers)
            steps.append(_Step(run, inputs, equation.outvars, need(inputs, kinds)))
    return steps[::-1], [uses.get(variable) for variable in jaxpr.invars]


def _step(
    jaxpr: Jaxpr, equation: Equation, wanted: tuple[Use, ...], makers: dict[Any, Equation]
) -> tuple[Callable, Sequence[Any], Sequence[Use]]:
    """A function, its inputs, and what they are needed as."""
    name, inputs = equation.primitive.name, equation.invars
    plain = partial(_as_written, jaxpr, equation)
    lazy = [(v, u) for v, u in zip(equation.outvars, wanted, strict=True) if isinstance(u, int)]
    if not lazy:
        return plain, inputs, [Plain.ARRAY] * len(inputs)
    if name in ("jit", "remat2"):
        return _nested(equation, wanted), inputs, _planned(equation.params["jaxpr"], wanted)[1]
    result, axis = lazy[0]
    if name == "dot_general":
        run, inputs = last_matmul.opened(equation, axis, makers)
        return partial(_with_its_name, jaxpr, equation, run), inputs, [Plain.ARRAY] * len(inputs)
    axes = OPERATIONS[name].class_axes(equation, axis) if name in OPERATIONS else {}
    # With one example, a bias has the logits' shape. It may be made in any way.
    if not axes and math.prod(result.aval.shape) != result.aval.shape[axis]:
        raise _unknown(jaxpr, equation)

    def replayed(*values: Any) -> Sequence[Any]:
        if not any(isinstance(values[place], LinearLogits) for place in axes):
            return plain(*values)
        return _with_its_name(
            jaxpr, equation, partial(OPERATIONS[name].replay, equation, axis), *values
        )

    return replayed, inputs, [axes.get(place, Plain.ARRAY) for place in range(len(inputs))]


def _nested(equation: Equation, wanted: tuple[Use, ...]) -> Callable:
    inner, parameters = equation.params["jaxpr"], equation.params
    run = partial(_run, weakref.proxy(inner), wanted)
    if equation.primitive.name == "jit":
        return _COMPILED.setdefault(inner, {}).setdefault(wanted, jax.jit(run, inline=True))
    prevent_cse = bool(np.any(parameters["prevent_cse"]))
    return jax.checkpoint(run, prevent_cse=prevent_cse, policy=parameters["policy"])


def _as_written(jaxpr: Jaxpr, equation: Equation, *values: Any) -> Sequence[Any]:
    if any(isinstance(value, LinearLogits) for value in values):
        raise _used_twice(written_as(jaxpr, equation))
    return evaluated(jaxpr, equation, values)


def _with_its_name(
    jaxpr: Jaxpr, equation: Equation, replay: Callable, *values: Any
) -> list[LinearLogits]:
    try:
        return [replay(*values)]
    except TypeError as error:
        raise _unknown(jaxpr, equation, f" {error}") from error


def _unknown(jaxpr: Jaxpr, equation: Equation, reason: str = "") -> TypeError:
    return TypeError(
        f"lazy_logits cannot see through {written_as(jaxpr, equation)}, which comes after the "
        f"model's last matmul or in its place.{reason}"
    )


def _used_twice(use: str) -> TypeError:
    return TypeError(
        f"lazy_logits would have to build the logits, because the model also uses them in {use}. "
        "A loss's statistics= gives predictions and log-probabilities without them."
    )
