"""Carries the state of Flax NNX models out of a trace, in which they may not be changed."""

import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import jax


class Call:
    def __init__(self, fn: Callable[..., Any], args: tuple, kwargs: dict[str, Any]):
        if isinstance(fn, MethodType):
            args, fn = (fn.__self__, *args), fn.__func__
        self._call, self._models = (fn, args, kwargs), []
        self._nnx: Any = sys.modules.get("flax.nnx")  # Without it, nobody holds such a model.
        if self._nnx:
            self._models = list(filter(self._is_model, jax.tree.leaves(self._call, self._is_model)))

    def on_a_copy(self) -> tuple[Any, Any]:
        """The result, and the variables that have changed."""
        if not self._models:
            fn, args, kwargs = self._call
            return fn(*args, **kwargs), None
        copies = self._nnx.clone(self._models)
        before = {path: jax.tree.leaves(value) for path, value in self._variables(copies)}
        copy_of = dict(zip(map(id, self._models), copies, strict=True))
        fn, args, kwargs = jax.tree.map(
            lambda leaf: copy_of.get(id(leaf), leaf), self._call, is_leaf=self._is_model
        )
        result = fn(*args, **kwargs)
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

    def _is_model(self, node: Any) -> bool:
        return isinstance(node, self._nnx.Pytree | self._nnx.Variable)

    def _variables(self, models: list) -> Any:
        return self._nnx.to_flat_state(self._nnx.state(models))
