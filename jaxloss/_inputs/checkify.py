"""Reports invalid values to `checkify`, at no cost to programs that do not use it.

A bare `debug_check` compiles to nothing, yet its effect takes the user's whole program off
`jit`'s fast dispatch, which adds about 0.1 ms to every call. So the checks sit in a loop of
one step that declares no effects. `checkify` reads inside a loop, and XLA removes it.
A transformation that traces the loop anew restores the effects: slower, but still right.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import checkify

from jaxloss._inputs.values import Findings


def reported(loss: Array, findings: Findings) -> Array:
    """`loss`, unchanged, with a `debug_check` for each finding."""
    # JAX takes this for a use of the loop, and keeps it. XLA folds it to 1, and drops it.
    one = _beneath_vmap(findings, lax.stop_gradient(loss)) * 0 + 1
    return loss * one.astype(loss.dtype)


def _beneath_vmap(findings: Findings, witness: Array) -> Array:
    """Places the loop outside any `vmap` in progress, with the batch's findings merged.

    `witness` is batched whenever anything is, even if the findings are not.
    """
    placed = []

    @jax.custom_batching.custom_vmap
    def probe(findings: Findings, witness: Array) -> Array:
        return jnp.int32(1)

    @probe.def_vmap
    def _(size: int, mapped: list, findings: Findings, witness: Array) -> tuple[Array, bool]:
        placed.append(True)
        if size == 0:
            return jnp.int32(1), False
        # Where nothing is invalid, the example is the lowest value of its dtype.
        merged = {text: (bad.any(), example.max()) for text, (bad, example) in findings.items()}
        return _beneath_vmap(merged, witness), False

    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(findings)):
        return jnp.int32(1)  # Beneath an eager `vmap`; `checkify` would have traced it.
    one = probe(findings, witness)
    if placed:
        return one
    # JAX's self-checks would notice the undeclared effects.
    return _check_once(findings) if jax.config.jax_enable_checks else _check_quietly(findings)


def _check_once(findings: Findings) -> Array:
    def step(count: Array) -> Array:
        for message, (invalid, example) in findings.items():
            checkify.debug_check(~invalid, message, example)
        return count + 1

    return lax.while_loop(lambda count: count < 1, step, jnp.int32(0))


def _check_quietly(findings: Findings) -> Array:
    traced = jax.make_jaxpr(_check_once)(findings)
    (loop,) = traced.eqns
    body = loop.params["body_jaxpr"]
    body = body.replace(jaxpr=body.jaxpr.replace(effects=frozenset()))
    quiet = traced.jaxpr.replace(eqns=[loop.replace(params=loop.params | {"body_jaxpr": body})])
    return jax.core.eval_jaxpr(quiet, traced.consts, *jax.tree.leaves(findings))[0]
