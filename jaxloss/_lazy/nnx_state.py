"""Carries the state of Flax NNX models out of a trace, in which they may not be changed."""

import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


class Call:
    def __init__(self, fn: Callable[..., Any], args: tuple, kwargs: dict[str, Any]):
        if isinstance(fn, MethodType):
            args, fn = (fn.__self__, *args), fn.__func__
        self._call = fn, args, kwargs
        self._nnx: Any = sys.modules.get("flax.nnx")  # Without it, nobody holds such a model.
        self._models = list(filter(self._is_model, jax.tree.leaves(self._call, self._is_model)))

    def on_a_copy(self) -> tuple[Any, Any]:
        """The result, and the variables that have changed."""
        if not self._models:
            return self._result({}), None
        copies = self._nnx.clone(self._models)
        before = {path: jax.tree.leaves(value) for path, value in self._variables(copies)}
        result = self._result(dict(zip(map(id, self._models), copies, strict=True)))
        self._structure = self._nnx.graphdef(copies)
        # Flax refuses any write to a model from outside the current `grad`, such as a teacher.
        return result, self._nnx.from_flat_state(
            (path, value)
            for path, value in self._variables(copies)
            if [*map(id, jax.tree.leaves(value))] != [*map(id, before.get(path, ()))]
        )

    def apply(self, changes: Any) -> None:
        if not self._models:
            return
        for place, state in changes.items():
            self._nnx.update(self._models[place], state)
        if self._nnx.graphdef(self._models) != self._structure:
            raise TypeError(
                "lazy_logits can carry over only a model's arrays and variables, but this call "
                "also changed another of its attributes."
            )

    def _result(self, copy_of: dict[int, Any]) -> Any:
        def traced(leaf: Any) -> Any:
            # Of two NumPy arrays, NumPy would take the product, unseen.
            is_numpy = isinstance(leaf, np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating)
            return jnp.asarray(leaf) if is_numpy else copy_of.get(id(leaf), leaf)

        fn, args, kwargs = jax.tree.map(traced, self._call, is_leaf=self._is_model)
        return fn(*args, **kwargs)

    def _is_model(self, node: Any) -> bool:
        return bool(self._nnx) and isinstance(node, self._nnx.Pytree | self._nnx.Variable)

    def _variables(self, models: list) -> Any:
        return self._nnx.to_flat_state(self._nnx.state(models))
