"""Carries the writes to Keras's variables out of a trace, whose values must not stay in them."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from jax import Array


class Writes:
    def __init__(self) -> None:
        self._latest: dict[int, tuple[Any, Array]] = {}

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        if not (keras := sys.modules.get("keras")):  # Without it, nobody holds such a variable.
            yield
            return
        latest = self._latest

        class Scope(keras.StatelessScope):  # type: ignore[name-defined]
            def add_update(self, update: tuple[Any, Array]) -> None:
                latest[id(update[0])] = update

            def get_current_value(self, variable: Any) -> Array | None:
                if id(variable) in latest:
                    return latest[id(variable)][1]
                # Inside `fit`, that scope has the values that are differentiated.
                return self.original_scope and self.original_scope.get_current_value(variable)

        with Scope(collect_losses=True) as scope:
            yield
        if scope.losses:
            raise TypeError("lazy_logits cannot carry over what a Keras layer passes to add_loss.")

    @property
    def values(self) -> list[Array]:
        return [value for _, value in self._latest.values()]

    def apply(self, values: list[Array]) -> None:
        for (variable, _), value in zip(self._latest.values(), values, strict=True):
            variable.assign(value)
