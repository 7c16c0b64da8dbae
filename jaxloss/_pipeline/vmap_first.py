"""Lets a `vmap` reach a loss before the `grad` around it does.

JAX maps a `custom_vjp` by mapping its two passes. Each element of the batch would then have its
own gradient of a kernel matrix that all of them share. Here the batch becomes more examples.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jax import Array
from jax.interpreters import ad, mlir

from jaxloss._core.job import Job
from jaxloss._core.operands import Operands
from jaxloss._pipeline.primitives import arithmetic_of, define, jvp_of_moving, with_leading_axis

type Loss = Callable[[Operands], Operands]


def vmap_first(loss: Loss, job: Job, operands: Operands) -> Operands:
    """`loss(operands)`, for a `loss` that takes any number of leading axes."""
    found = primitive.bind(*operands.values(), loss=loss, job=job, names=tuple(operands))
    return dict(zip(job.values, found, strict=True))


def _call(*arrays: Array, loss: Loss, job: Job, names: tuple) -> list[Array]:
    found = loss(dict(zip(names, arrays, strict=True)))
    return [found[name] for name in job.values]


def _result_types(*types: Any, loss: Loss, job: Job, names: tuple) -> list:
    operands = dict(zip(names, types, strict=True))
    return [job.result_type(name, dtype, operands) for name, dtype in job.values.items()]


def _batch(arrays: Sequence[Array], axes: Sequence, *, loss: Loss, job: Job, names: tuple) -> tuple:
    operands = with_leading_axis(names, arrays, axes, whole={job.lead(names)})
    results = primitive.bind(*operands.values(), loss=loss, job=job, names=names)
    return results, [0] * len(results)


def _jvp(arrays: Sequence[Array], tangents: Sequence, **parameters: Any) -> tuple:
    return jvp_of_moving(partial(_call, **parameters), arrays, tangents)


def _lower(context: Any, *values: Any, job: Job, **parameters: Any) -> Any:
    with arithmetic_of(job):
        return mlir.lower_fun(partial(_call, job=job, **parameters))(context, *values)


primitive = define("jaxloss_vmap_first", _result_types, _batch)
mlir.register_lowering(primitive, _lower)
ad.primitive_jvps[primitive] = _jvp
