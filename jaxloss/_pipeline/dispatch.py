"""Hands a job to a backend, when the program is lowered.

Only then is it known which platform and how many devices the program is for, and how large
`vmap` has made the job. So the job stays one primitive until then. JAX never differentiates
what a backend does: derivatives of the primitive come from the rule and from plain code.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, mlir, partial_eval

from jaxloss._backends import BACKENDS
from jaxloss._core.backend import Backend, Target
from jaxloss._core.job import Job
from jaxloss._core.numerics import ACCURACY, using
from jaxloss._core.operands import COTANGENT_OF, Key, Operands, Wanted
from jaxloss._pipeline.arguments import require_choice
from jaxloss._pipeline.forward_mode import tangents_of
from jaxloss._pipeline.internals import target_of
from jaxloss._pipeline.primitives import (
    arithmetic_of,
    define,
    is_moving,
    jvp_of_moving,
    with_leading_axis,
)

_DIFFERENTIABLE = Target(platform=None)


def evaluate(job: Job, operands: Operands, wanted: Wanted) -> Operands:
    """What is wanted: the sum of the weighed terms, statistics, or gradients."""
    choices = dict.fromkeys([None, *(backend.IMPLEMENTATION for backend in reversed(BACKENDS))])
    require_choice("implementation", job.implementation, tuple(choices))
    job.require_known([*operands, *wanted])
    if not wanted:
        return {}
    parameters = {"job": job, "names": tuple(operands), "wanted": tuple(wanted.items())}
    return dict(zip(wanted, primitive.bind(*operands.values(), **parameters), strict=True))


def _run(target: Target, *arrays: Array, job: Job, names: tuple, wanted: tuple) -> list[Array]:
    operands = dict(zip(names, arrays, strict=True))
    found: Operands = {}
    forced = job.implementation if target.platform and all(a.size for a in arrays) else None
    for backend in BACKENDS:
        missing = {name: dtype for name, dtype in wanted if name not in found}
        if missing and _takes(backend, forced, job, operands, missing, target):
            found |= backend.evaluate(job, operands, missing, target)
            if Key.KEPT in missing and Key.KEPT not in found:  # Its backward pass then reads none.
                found |= job.zeros(operands, {Key.KEPT: missing[Key.KEPT]})
    return [found[name].astype(dtype) for name, dtype in wanted]


def _takes(
    backend: Backend,
    forced: str | None,
    job: Job,
    operands: Operands,
    wanted: Wanted,
    target: Target,
) -> bool:
    obstacle = backend.unsupported(job, operands, target)
    if backend.IMPLEMENTATION == "xla":  # Between them, these take every job.
        return obstacle is None
    is_forced = forced == backend.IMPLEMENTATION
    if is_forced and obstacle:
        raise ValueError(
            f"implementation={forced!r} cannot be honoured: {obstacle}. "
            "Leave implementation=None to fall back on XLA."
        )
    if job.implementation is not None or obstacle:
        return is_forced
    return backend.preferred(job, operands, wanted, target)


def _lower(platform: str, context: Any, *values: Any, job: Job, **parameters: Any) -> Any:
    run = partial(_run, target_of(platform, context), job=job, **parameters)
    if any(any(type_.sharding.spec.partitions) for type_ in context.avals_in):
        # Only a `vmap` over an explicit mesh axis leaves a split here. Backends do not see it.
        shardings = [type_.sharding for type_ in context.avals_out]
        axes = shardings[0].mesh.explicit_axes
        run = jax.sharding.auto_axes(run, axes=axes, out_sharding=shardings)
    accuracy = lax.AccuracyMode.HIGHEST if platform == "tpu" else None  # Its default is coarse.
    with arithmetic_of(job), using(ACCURACY, accuracy):
        return mlir.lower_fun(run)(context, *values)


def _result_types(*types: Any, job: Job, names: tuple, wanted: tuple) -> list:
    operands = dict(zip(names, types, strict=True))
    return [job.result_type(name, dtype, operands) for name, dtype in wanted]


def _batch(
    arrays: Sequence[Array], axes: Sequence, *, job: Job, names: tuple, wanted: tuple
) -> tuple:
    """A `vmap` becomes one more leading axis, so that it stays one launch.

    It keeps no block: the other pass may be mapped differently, and would misread it.
    """
    mapped = [given for given in zip(names, arrays, axes, strict=True) if given[0] != Key.KEPT]
    names, arrays, axes = zip(*mapped, strict=True)
    asked = {name: dtype for name, dtype in wanted if name != Key.KEPT}
    # An operand that the batch shares needs a copy for each gradient that is wanted of it.
    operands = with_leading_axis(names, arrays, axes, whole={job.lead(names), *asked})
    found = evaluate(dataclasses.replace(job, kept=None), operands, asked)
    found |= job.zeros(operands, {name: dtype for name, dtype in wanted if name == Key.KEPT})
    return [found[name] for name, _ in wanted], [
        None if name == Key.KEPT else 0 for name, _ in wanted
    ]


def _jvp(
    arrays: Sequence[Array], tangents: Sequence, *, job: Job, names: tuple, wanted: tuple
) -> tuple:
    """Serves the second and higher derivatives. The first is the `custom_vjp` in `loss.py`."""
    operands = dict(zip(names, arrays, strict=True))
    found, plain_job = evaluate(job, operands, dict(wanted)), dataclasses.replace(job, kept=None)
    moves = {k: move for k, move in zip(names, tangents, strict=True) if is_moving(move)}
    moves = {k: move for k, move in moves.items() if k != Key.COTANGENT and k not in COTANGENT_OF}
    dtypes = {name: move.dtype for name, move in moves.items()}
    of_statistic = {statistic: name for name, statistic in COTANGENT_OF.items()}

    def pull(arrays: Sequence[Array], cotangents: Operands) -> list[Array]:
        saved = dict(zip(names, arrays, strict=True))
        given = {of_statistic.get(name, Key.COTANGENT): ct for name, ct in cotangents.items()}
        given = {Key.COTANGENT: jnp.zeros_like(saved[Key.COTANGENT])} | given
        return list(evaluate(plain_job, saved | given, dtypes).values())

    values = {name: value for name, value in found.items() if name not in names}
    changes = tangents_of(values, pull, arrays, list(moves.values()))
    if gradients := tuple(pair for pair in wanted if pair[0] in names):
        plain = partial(_run, _DIFFERENTIABLE, job=plain_job, names=names, wanted=gradients)
        changes |= zip(dict(gradients), jvp_of_moving(plain, arrays, tangents)[1], strict=True)
    return list(found.values()), [changes[name] for name in found]


def _prune(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Drops the gradients, or the kept block, that the backward pass turned out not to read."""
    equation = rest[-1]  # JAX 0.12 passes one more argument before it.
    job, wanted = equation.params["job"], equation.params["wanted"]
    if not any(used):
        return [False] * len(equation.invars), None
    # A kernel is chosen by whether the loss comes with its gradient, so the values stay.
    keep = [is_used or name in job.values for (name, _), is_used in zip(wanted, used, strict=True)]
    parameters = equation.params | {"wanted": tuple(itertools.compress(wanted, keep))}
    results = list(itertools.compress(equation.outvars, keep))
    return [True] * len(equation.invars), equation.replace(outvars=results, params=parameters)


primitive = define("jaxloss_evaluate", _result_types, _batch)
mlir.register_lowering(primitive, partial(_lower, "other"))
for _platform in ("cpu", "cuda", "tpu"):
    mlir.register_lowering(primitive, partial(_lower, _platform), platform=_platform)
ad.primitive_jvps[primitive] = _jvp
partial_eval.dce_rules[primitive] = _prune
