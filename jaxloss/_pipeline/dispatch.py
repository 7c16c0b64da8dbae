"""Hands a job to a backend, when the program is lowered.

Only then is it known which platform and how many devices the program is for, and how large
`vmap` has made the job. So the job stays one primitive until then. JAX never differentiates
what a backend does: derivatives of the primitive come from the rule and from plain code.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.interpreters import ad, mlir

from jaxloss._backends import BACKENDS
from jaxloss._core.backend import Backend, Target
from jaxloss._core.job import LOSS, Job, Operands, Wanted
from jaxloss._pipeline.arguments import require_choice
from jaxloss._pipeline.forward_mode import tangent_of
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


def target_of(platform: str, context: Any) -> Target:
    """Reads JAX's lowering context."""
    module = context.module_context
    axes = module.axis_context
    if hasattr(axes, "manual_axes"):  # Inside `shard_map`.
        sizes = [size for name, size in axes.mesh.shape.items() if name not in axes.manual_axes]
        devices = math.prod(sizes)
    else:
        devices = axes.num_devices
    is_portable = module.lowering_parameters.for_export or module.backend is None
    return Target(platform, devices, () if is_portable else tuple(module.backend.devices()))


def _lower(platform: str, context: Any, *values: Any, job: Job, **parameters: Any) -> Any:
    run = partial(_run, target_of(platform, context), job=job, **parameters)
    if any(any(type_.sharding.spec.partitions) for type_ in context.avals_in):
        # Only a `vmap` over an explicit mesh axis leaves a split here. Backends do not see it.
        shardings = [type_.sharding for type_ in context.avals_out]
        axes = shardings[0].mesh.explicit_axes
        run = jax.sharding.auto_axes(run, axes=axes, out_sharding=shardings)
    with arithmetic_of(job):
        return mlir.lower_fun(run)(context, *values)


def _result_types(*types: Any, job: Job, names: tuple, wanted: tuple) -> list:
    operands = dict(zip(names, types, strict=True))
    return [job.result_type(name, dtype, operands) for name, dtype in wanted]


def _batch(
    arrays: Sequence[Array], axes: Sequence, *, job: Job, names: tuple, wanted: tuple
) -> tuple:
    """A `vmap` becomes one more leading axis, so that it stays one launch."""
    # An operand that the batch shares needs a copy for each gradient that is wanted of it.
    operands = with_leading_axis(names, arrays, axes, whole={job.lead(names), *dict(wanted)})
    return list(evaluate(job, operands, dict(wanted)).values()), [0] * len(wanted)


def _jvp(
    arrays: Sequence[Array], tangents: Sequence, *, job: Job, names: tuple, wanted: tuple
) -> tuple:
    """Serves the second and higher derivatives. The first is the `custom_vjp` in `loss.py`."""
    operands = dict(zip(names, arrays, strict=True))
    moves = {name: move for name, move in zip(names, tangents, strict=True) if is_moving(move)}
    found = evaluate(job, operands, dict(wanted))
    changes = {k: tangent(job, k, v, operands, moves) for k, v in found.items() if k not in names}
    if gradients := tuple(pair for pair in wanted if pair[0] in names):
        plain = partial(_run, _DIFFERENTIABLE, job=job, names=names, wanted=gradients)
        changes |= zip(dict(gradients), jvp_of_moving(plain, arrays, tangents)[1], strict=True)
    return list(found.values()), [changes[name] for name in found]


def tangent(job: Job, name: str, value: Array, operands: Operands, moves: Operands) -> Array:
    """How the loss or a statistic changes when the operands move, according to its rule."""
    if name != LOSS:
        if (statistic := job.of_statistic(name)) is None:
            return tangent_of(value, lambda *_: [], [], [])
        unread = {"weights", *job.formula.operands} - statistic.formula.operands.keys()
        job, operands = statistic, {k: v for k, v in operands.items() if k not in unread}
    moves = {k: move for k, move in moves.items() if k in operands and k != "cotangent"}
    names, dtypes = tuple(operands), {k: move.dtype for k, move in moves.items()}

    def pull(arrays: Sequence[Array], cotangent: Array) -> list[Array]:
        saved = dict(zip(names, arrays, strict=True))
        return list(evaluate(job, saved | {"cotangent": cotangent}, dtypes).values())

    return tangent_of(value, pull, list(operands.values()), list(moves.values()))


primitive = define("jaxloss_evaluate", _result_types, _batch)
mlir.register_lowering(primitive, partial(_lower, "other"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(primitive, partial(_lower, _platform), platform=_platform)
ad.primitive_jvps[primitive] = _jvp
