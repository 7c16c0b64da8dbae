"""Turns a model that returns logits into one that returns `LinearLogits`."""

from collections.abc import Callable
from typing import Any

import jax

from jaxloss._lazy.keras_state import Writes
from jaxloss._lazy.nnx_state import Call
from jaxloss._lazy.replay import with_lazy_first_result


def lazy_logits(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a model, so that it returns `LinearLogits` in place of its logits.

    The model is traced as `jit` would trace it. All but its last matmul then runs as written,
    and what follows that matmul is replayed on `LinearLogits`. Keras's variables advance as
    usual. So does a Flax NNX model that is `fn`, the owner of the method `fn`, or an argument.

    Args:
        fn: A function or a model that returns logits, or a tuple that starts with them.

    Returns:
        A function of the same arguments. It raises `TypeError` if the logits go through an
        operation that `LinearLogits` cannot stand for, or if `fn` also uses them itself.

    Examples:
        >>> def model(embedding, tokens):
        ...     return 30 * jnp.tanh(embedding[tokens] @ embedding.T / 30)
        >>> logits = jaxloss.lazy_logits(model)(jnp.ones((1000, 8)), jnp.array([[4, 2, 7]]))
        >>> logits.shape, logits.features.shape, logits.softcap
        ((1, 3, 1000), (1, 3, 8), 30.0)
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function or a model, but is {type(fn).__name__}.")

    def lazy(*args: Any, **kwargs: Any) -> Any:
        call, writes = Call(fn, args, kwargs), Writes()
        returned: list[Any] = []

        def arrays() -> list[jax.Array]:
            result, changes = call.on_a_copy()
            _require_logits(result)
            leaves, structure = jax.tree.flatten((result, changes, writes.values))
            # Whatever is no array, such as a name or a count, goes round the trace.
            returned.extend([structure, *(None if isinstance(x, jax.Array) else x for x in leaves)])
            return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

        with writes.held_back():
            jaxpr = jax.make_jaxpr(arrays)()
        found, (structure, *leaves) = iter(with_lazy_first_result(jaxpr)), returned
        result, changes, written = structure.unflatten(
            next(found) if x is None else x for x in leaves
        )
        call.apply(changes)
        writes.apply(written)
        return result

    return lazy


def _require_logits(result: Any) -> None:
    while isinstance(result, tuple) and result:
        result = result[0]
    if not isinstance(result, jax.Array) or not result.ndim:
        got = "a scalar" if isinstance(result, jax.Array) else type(result).__name__
        raise TypeError(
            f"lazy_logits needs a function that returns logits, or a tuple that starts with them, "
            f"but got {got} there."
        )
