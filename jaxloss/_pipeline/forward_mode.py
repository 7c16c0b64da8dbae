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

from jaxloss._core.operands import Operands
from jaxloss._pipeline.primitives import define, jvp_of_moving

# Given the residuals, and the cotangents of those outputs that have any, that of each input.
type Pullback = Callable[[Sequence[Array], Operands], Sequence[Array]]
type Outputs = tuple[tuple[str, Any], ...]  # The name and the type of each.


def with_forward_mode(
    ruled: Callable[[Operands, Operands], Operands], operands: Operands
) -> Operands:
    """`ruled(varied, fixed)`, in every mode of differentiation. `custom_vjp` allows only one."""
    function = jax.custom_jvp(partial(ruled, {}))

    @partial(function.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Operands], tangents: tuple[Operands]) -> tuple[Operands, Operands]:
        moves = {
            name: tangent
            for name, tangent in tangents[0].items()
            if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
        }
        fixed = dict(primals[0])
        varied = {name: fixed.pop(name) for name in moves}
        values, pull_back = jax.vjp(lambda x: ruled(x, fixed), varied)
        residuals, structure = jax.tree.flatten(pull_back)
        zeros = {name: ad.Zero(jax.typeof(v).to_ct_aval()) for name, v in values.items()}

        def pull(residuals: Sequence[Array], cotangents: Operands) -> list[Array]:
            return jax.tree.leaves(jax.tree.unflatten(structure, residuals)(zeros | cotangents))

        return values, tangents_of(values, pull, residuals, jax.tree.leaves(moves))

    return function(operands)


def tangents_of(
    values: Operands, pull: Pullback, residuals: Sequence[Array], tangents: Sequence[Array]
) -> Operands:
    """How `values` change when their inputs change by `tangents`, according to `pull`."""
    types = {name: jax.typeof(value) for name, value in values.items()}
    outputs = tuple((k, v) for k, v in types.items() if tangents and v.dtype.kind == "f")
    parameters = {"pull": pull, "saved": len(residuals), "outputs": outputs}
    found = _jacobian.bind(*residuals, *tangents, **parameters) if outputs else []
    zeros = {
        k: ad.zeros_like_aval(v.to_tangent_aval())
        for k, v in types.items()
        if k not in dict(outputs)
    }
    return zeros | dict(zip(dict(outputs), found, strict=True))


def _push(*operands: Array, pull: Pullback, saved: int, outputs: Outputs) -> list[Array]:
    # `pull` is linear in the cotangents, so its derivative is the same at any point.
    anywhere = {name: ad.zeros_like_aval(type_) + 1 for name, type_ in outputs}
    _, transposed = jax.vjp(lambda cotangents: list(pull(operands[:saved], cotangents)), anywhere)
    (found,) = transposed(list(operands[saved:]))
    return [found[name] for name, _ in outputs]


def _transpose(
    cotangents: list, *operands: Any, pull: Pullback, saved: int, outputs: Outputs
) -> list:
    pairs = zip(dict(outputs), cotangents, strict=True)
    if not (given := {name: ct for name, ct in pairs if not isinstance(ct, ad.Zero)}):
        return [None] * len(operands)
    found = zip(pull(operands[:saved], given), operands[saved:], strict=True)
    return [None] * saved + [
        ct if ad.is_undefined_primal(tangent) else None for ct, tangent in found
    ]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **parameters: Any) -> tuple:
    return jvp_of_moving(partial(_push, **parameters), primals, tangents)


def _batch(
    operands: Sequence[Array], axes: Sequence, *, pull: Pullback, saved: int, outputs: Outputs
) -> tuple:
    def mapped(of: Callable) -> Callable:
        return jax.vmap(of, tuple(axes))

    def zeros(*_: Array) -> list[Array]:
        return [ad.zeros_like_aval(type_) for _, type_ in outputs]

    # `vmap` itself knows how the new axis is sharded.
    tangents = mapped(lambda *operands: operands[saved:])(*operands)
    types = jax.make_jaxpr(mapped(zeros))(*operands).out_avals
    pulls = jax.vmap(pull, (tuple(axes[:saved]), 0))
    parameters = {
        "pull": lambda saved, cotangents: pulls(tuple(saved), cotangents),
        "saved": saved,
        "outputs": tuple(zip(dict(outputs), types, strict=True)),
    }
    return _jacobian.bind(*operands[:saved], *tangents, **parameters), [0] * len(outputs)


_jacobian = define("jaxloss_jacobian", lambda *_, outputs, **__: [*dict(outputs).values()], _batch)
mlir.register_lowering(_jacobian, mlir.lower_fun(_push))
ad.primitive_transposes[_jacobian] = _transpose
ad.primitive_jvps[_jacobian] = _jvp
