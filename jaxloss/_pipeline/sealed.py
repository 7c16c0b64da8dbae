"""Runs a user's function of one token in the types that it was traced with.

A jaxpr belongs to the mesh that it was traced under, and cannot be replayed inside our own
`shard_map`. So it stays one primitive, which JAX differentiates through its Jacobian.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad, mlir

from jaxloss._core import mesh
from jaxloss._pipeline.primitives import define, is_moving


@dataclasses.dataclass(frozen=True)
class Sealed:
    """`function` takes a vector for each of the `types`, and gives one vector of `size`."""

    function: Callable[..., Array]
    types: tuple[Any, ...]
    mesh: jax.sharding.AbstractMesh
    size: int = 1

    def __call__(self, like: Array, *inputs: Array) -> Array:
        """For each token. The result has the leading axes and the dtype of `like`."""
        axes, lead = mesh.varying_axes(like, *inputs), like.shape[:-1]
        each = (mesh.varying(jnp.broadcast_to(x, (*lead, x.shape[-1])), axes) for x in inputs)
        return _primitive.bind(mesh.varying(like, axes), *each, sealed=self)[0]


def _result_types(like: Any, *_: Any, sealed: Sealed) -> list:
    return [like.update(shape=(*like.shape[:-1], sealed.size), weak_type=False)]


def _batch(arrays: Sequence[Array], axes: Sequence, *, sealed: Sealed) -> tuple:
    return [sealed(*jax.vmap(lambda *arrays: arrays, tuple(axes))(*arrays))], [0]


def _jvp(arrays: Sequence[Array], tangents: Sequence, *, sealed: Sealed) -> tuple:
    value = sealed(*arrays)
    change = jnp.zeros_like(value)
    # Reverse mode would sum over the devices on which a closed-over value differs.
    is_varying = any(type_.manual_axis_type.varying for type_ in sealed.types)
    for place, tangent in enumerate(tangents[1:]):
        if is_moving(tangent):
            jacobian = (jax.jacfwd if is_varying else jax.jacrev)(sealed.function, place)
            size, flat = tangent.shape[-1], partial(_flat, jacobian)
            slopes = dataclasses.replace(sealed, function=flat, size=sealed.size * size)(*arrays)
            slopes = slopes.reshape(*value.shape, size)
            change += (slopes * tangent[..., None, :].astype(value.dtype)).sum(-1)
    return [value], [change]


def _flat(function: Callable[..., Array], *inputs: Array) -> Array:
    return function(*inputs).ravel()


def _lower(context: Any, *values: Any, sealed: Sealed) -> Any:
    def of_one_token(like: Array, *inputs: Array) -> Array:
        return sealed.function(*inputs).astype(like.dtype)

    def as_traced(given: Any, traced: Any) -> Any:
        whole = traced.sharding.update(spec=jax.P())
        return traced.update(shape=given.shape, dtype=given.dtype, sharding=whole, weak_type=False)

    mapped = of_one_token
    for _ in context.avals_out[0].shape[:-1]:
        mapped = jax.vmap(mapped)
    with jax.sharding.use_abstract_mesh(sealed.mesh):
        traced = (jax.typeof(0.0), *sealed.types)
        context = context.replace(avals_in=list(map(as_traced, context.avals_in, traced)))
        return mlir.lower_fun(mapped, multiple_results=False)(context, *values)


_primitive = define("jaxloss_sealed", _result_types, _batch)
mlir.register_lowering(_primitive, _lower)
ad.primitive_jvps[_primitive] = _jvp
