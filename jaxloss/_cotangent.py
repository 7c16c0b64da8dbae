"""Tells the forward pass what only the backward pass knows: whether the cotangent is 1.

A kernel writes the gradient during the forward pass. If the loss is then scaled, as in
`0.5 * loss`, that gradient takes a second pass over memory, and XLA's single fused pass
is faster. JAX traces both passes before it lowers either. So the forward pass branches on
a flag that is read at lowering, the backward pass sets it, and XLA keeps one branch.
Either branch is right; the flag only chooses the faster.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.interpreters import ad, batching, mlir

from jaxloss import _hardware

_SPREADS = frozenset({"broadcast_in_dim", "pvary", "reshard"})


class _Note:
    """Compared by identity, so that JAX's caches keep each call's note apart."""

    unscaled = True


def watching_cotangent(loss: Callable[..., Array]) -> Callable[..., Array]:
    """Passes `loss` the flag as `unscaled`, where a kernel might be chosen under `jit`."""

    @functools.wraps(loss)
    def call(**arguments: Any) -> Array:
        is_traced = isinstance(arguments["logits"], jax.core.Tracer)
        if not is_traced or arguments["implementation"] or _hardware.obstacle(forced=False):
            return loss(**arguments)
        note, (read, watch) = _Note(), _primitives()
        unscaled = read.bind(note=note)
        if not isinstance(unscaled, jax.core.Tracer):  # The forward pass runs at once.
            return loss(**arguments)
        return watch.bind(loss(**arguments, unscaled=unscaled), note=note)

    return call


def _transpose(cotangent: Any, _: Any, *, note: _Note) -> list:
    note.unscaled &= _is_one(cotangent)
    return [cotangent]


def _is_one(value: Any) -> bool:
    """Under `jit`, `grad`'s 1 is a traced literal, which a sum or a mesh may spread."""
    if isinstance(value, jax.core.Tracer):
        value = value.full_lower()
    if not isinstance(value, jax.core.Tracer):
        return not isinstance(value, ad.Zero) and bool(np.all(np.asarray(value) == 1))
    source = getattr(value, "parent", None)  # Only a tracer of `jit` has one.
    return (
        source is not None and source.primitive.name in _SPREADS and _is_one(source.in_tracers[0])
    )


@functools.cache
def _primitives() -> tuple[Any, Any]:
    """A constant that reads a note when lowered, and an identity that writes it when transposed."""
    from jax.extend.core import Primitive  # `jax.extend` imports parts of Pallas.

    read = Primitive("jaxloss_cotangent_is_one")
    read.def_impl(lambda *, note: np.bool_(note.unscaled))
    read.def_abstract_eval(lambda *, note: jax.core.ShapedArray((), np.bool_))
    mlir.register_lowering(read, lambda _, *, note: [mlir.ir_constant(np.bool_(note.unscaled))])

    watch = Primitive("jaxloss_watch_cotangent")
    watch.def_impl(lambda loss, *, note: loss)
    watch.def_abstract_eval(lambda loss, *, note: loss)
    mlir.register_lowering(watch, lambda _, loss, *, note: [loss])
    ad.deflinear2(watch, _transpose)
    batching.defvectorized(watch)
    return read, watch
