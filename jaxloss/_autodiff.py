"""Differentiation: a formula's slopes become a `custom_vjp`, and forward mode follows."""

from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxloss._job import Evaluate, Operands
from jaxloss._mesh import varying_axes


def with_rule(
    value: Callable[[Operands], Array],
    gradients: Callable[[Operands, Array], Operands],
) -> Callable[[Operands, Operands], Array]:
    """`value` as a `custom_vjp` function of the moving and the fixed operands.

    `gradients` is the hand-written rule. The operands it leaves out (labels, class
    weights, smoothing) have no clamp and no tail to lose, so autodiff serves them.
    """

    def bare(moving: Operands, fixed: Operands) -> Array:
        return value(fixed | moving)

    def backward(saved: tuple[Operands, Operands], cotangent: Array) -> tuple[Operands, None]:
        moving, fixed = saved
        by_hand = gradients(fixed | moving, cotangent)
        found = {name: sum_to(by_hand[name], moving[name]) for name in moving if name in by_hand}
        if others := {name: moving[name] for name in moving if name not in by_hand}:
            found |= jax.vjp(lambda others: bare(moving | others, fixed), others)[1](cotangent)[0]
        return found, None

    ruled = jax.custom_vjp(bare)
    # The forward pass calls the bare function: calling `ruled` would break jvp of jvp.
    ruled.defvjp(lambda *operands: (bare(*operands), operands), backward)
    # With nothing moving no pullback consumes the `custom_vjp`, and `jvp` would meet it.
    return lambda moving, fixed: (ruled if moving else bare)(moving, fixed)


def differentiable(evaluate: Evaluate, operands: Operands) -> Array:
    """The loss of `evaluate`, under every mode and order of differentiation.

    `custom_vjp` alone refuses forward mode. But each output has elements of its own,
    so pulling back ones gives every slope, and slopes serve both directions.
    """

    @jax.custom_jvp
    def loss(operands: Operands) -> Array:
        return evaluate(operands, frozenset())[0]

    @partial(loss.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Operands], tangents: tuple[Operands]) -> tuple[Array, Array]:
        (operands,) = primals
        moves = {
            name: tangent
            for name, tangent in tangents[0].items()
            if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
        }
        value, slopes = evaluate(operands, frozenset(moves))
        moving = {name: operands[name] for name in moves}
        return _follow_slopes((lax.stop_gradient(value), slopes, moving), (None, None, moves))

    return loss(operands)


@jax.custom_jvp
def _with_slopes(value: Array, slopes: Operands, moving: Operands) -> Array:
    """`value`, which higher orders then differentiate by `slopes` without computing it again."""
    return value


@_with_slopes.defjvp
def _follow_slopes(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    value, slopes, _ = primals
    changes = [
        sum_to(slopes[name].astype(value.dtype) * move.astype(value.dtype), value)
        for name, move in tangents[2].items()
    ]
    return _with_slopes(*primals), reduce(jnp.add, changes or [jnp.zeros_like(value)])


def differentiated_as(function: Callable, reference: Callable) -> Callable:
    """`function`, with the derivatives of `reference`, which computes the same."""
    wrapped = jax.custom_jvp(lambda *arguments: function(*arguments))
    wrapped.defjvp(lambda primals, tangents: jax.jvp(reference, primals, tangents))
    return wrapped


def sum_to(array: Array, like: Array) -> Array:
    """Undoes the broadcast of `like`, over array axes and over manual mesh axes."""
    if like.ndim == 0:
        array = array.sum()
    else:
        axes = [axis for axis, size in enumerate(like.shape) if size != array.shape[axis]]
        array = array.sum(axes, keepdims=True) if axes else array
    split = varying_axes(array) - varying_axes(like)
    return lax.psum(array, tuple(sorted(split))) if split else array
