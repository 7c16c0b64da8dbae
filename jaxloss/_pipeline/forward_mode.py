"""Forward mode for functions that have only a reverse rule.

One linear primitive stands for the Jacobian. Transposed, it calls the rule. Evaluated, it
transposes the rule. Reverse mode therefore costs what it would without this file.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad, mlir

from jaxloss._core.job import Operands
from jaxloss._pipeline.primitives import define, jvp_of_moving

# Given the residuals and the output's cotangent, the cotangent of each input.
type Pullback = Callable[[Sequence[Array], Array], Sequence[Array]]


def with_forward_mode(
    ruled: Callable[[Operands, Operands], tuple[Array, Operands]],
    others_tangent: Callable[[str, Array, Operands, Operands], Array],
    operands: Operands,
) -> tuple[Array, Operands]:
    """`ruled(moving, fixed)`, in every mode of differentiation. `custom_vjp` allows only one.

    Its rule covers its first result. `others_tangent(name, result, operands, their tangents)`
    covers the rest.
    """
    function = jax.custom_jvp(partial(ruled, {}))

    @partial(function.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Operands], tangents: tuple[Operands]) -> tuple[tuple, tuple]:
        moves = {
            name: tangent
            for name, tangent in tangents[0].items()
            if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
        }
        fixed = dict(primals[0])
        moving = {name: fixed.pop(name) for name in moves}
        value, pull_back, others = jax.vjp(lambda x: ruled(x, fixed), moving, has_aux=True)
        residuals, structure = jax.tree.flatten(pull_back)

        def pull(residuals: Sequence[Array], cotangent: Array) -> list[Array]:
            return jax.tree.leaves(jax.tree.unflatten(structure, residuals)(cotangent))

        change = tangent_of(value, pull, residuals, jax.tree.leaves(moves))
        changes = {k: others_tangent(k, v, primals[0], moves) for k, v in others.items()}
        return (value, others), (change, changes)

    return function(operands)


def tangent_of(
    output: Array, pull: Pullback, residuals: Sequence[Array], tangents: Sequence[Array]
) -> Array:
    """How `output` changes when its inputs change by `tangents`, according to `pull`."""
    if not tangents:
        return ad.zeros_like_aval(jax.typeof(output).to_tangent_aval())
    parameters = {"pull": pull, "saved": len(residuals), "output": jax.typeof(output)}
    return _jacobian.bind(*residuals, *tangents, **parameters)[0]


def _push(*operands: Array, pull: Pullback, saved: int, output: Any) -> list[Array]:
    # `pull` is linear in the cotangent, so its derivative is the same at any point.
    anywhere = ad.zeros_like_aval(output) + 1
    _, transposed = jax.vjp(lambda cotangent: list(pull(operands[:saved], cotangent)), anywhere)
    return list(transposed(list(operands[saved:])))


def _transpose(cotangents: list, *operands: Any, pull: Pullback, saved: int, output: Any) -> list:
    if isinstance(cotangents[0], ad.Zero):
        return [None] * len(operands)
    found = pull(operands[:saved], cotangents[0])
    pairs = zip(found, operands[saved:], strict=True)
    return [None] * saved + [
        ct if ad.is_undefined_primal(tangent) else None for ct, tangent in pairs
    ]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **parameters: Any) -> tuple:
    return jvp_of_moving(partial(_push, **parameters), primals, tangents)


def _batch(
    operands: Sequence[Array], axes: Sequence, *, pull: Pullback, saved: int, output: Any
) -> tuple:
    def mapped(of: Callable) -> Callable:
        return jax.vmap(of, tuple(axes))

    # `vmap` itself knows how the new axis is sharded.
    tangents = mapped(lambda *operands: operands[saved:])(*operands)
    (batched,) = jax.make_jaxpr(mapped(lambda *_: ad.zeros_like_aval(output)))(*operands).out_avals
    pulls = jax.vmap(pull, (tuple(axes[:saved]), 0))
    parameters = {
        "pull": lambda saved, ct: pulls(tuple(saved), ct),
        "saved": saved,
        "output": batched,
    }
    return _jacobian.bind(*operands[:saved], *tangents, **parameters), [0]


_jacobian = define("jaxloss_jacobian", lambda *_, output, **__: [output], _batch)
mlir.register_lowering(_jacobian, mlir.lower_fun(_push))
ad.primitive_transposes[_jacobian] = _transpose
ad.primitive_jvps[_jacobian] = _jvp
