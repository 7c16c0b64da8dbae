"""How a formula that couples the classes of an example sees that example.

Under XLA a tile is the whole array. In a kernel each `max` and `sum` is one sweep
over a row held on chip.
"""

from collections.abc import Callable
from typing import Protocol

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

# The operands that have a class axis. A tile holds these, and "column": the class index.
PER_CLASS = frozenset({"predictions", "labels", "targets", "class_weights", "class_mask"})

Tile = dict[str, Array]
# Given each term's cotangent: for each operand, the gradient of one tile.
Slopes = Callable[[Array], dict[str, Callable[[Tile], Array]]]


class Row(Protocol):
    names: frozenset[str]
    size: int
    # Whether a select for each element costs more than some work for each row.
    shuns_selects: bool = False
    # Whether the terms of a sum stay in memory, so that a gradient should read just those.
    keeps_terms: bool = False

    def max(self, of: Callable[[Tile], dict[str, Array]]) -> dict[str, Array]:
        """Maxima over the classes, no lower than `lowest`. They carry no gradient."""

    def sum(self, of: Callable[[Tile], dict[str, Array]]) -> dict[str, Array]:
        """Sums over the classes."""

    def at(self, index: Array) -> Tile:
        """The operands at one class. An index out of range reads the nearest class."""

    def value_at(self, index: Array, of: Callable[[Tile], Array]) -> Array:
        """`of` at one class, in a row that is being summed anyway. Arbitrary out of range."""
        return of(self.at(index))

    def replace(self, tile: Tile, values: Array, index: Array, by: Array | float) -> Array:
        """A tile of `values` with one class set to `by`."""
        return jnp.where(tile["column"] == index, by, values)


def lowest(dtype: DTypeLike) -> float:
    """Where a maximum starts. It is finite, so that a row of -inf meets no inf - inf."""
    return float(jnp.finfo(dtype).min)


def unmasked(tile: Tile, value: Array, otherwise: float = 0.0) -> Array:
    """`value`, with `otherwise` in the classes that `where` masks."""
    return jnp.where(tile["class_mask"], value, otherwise) if "class_mask" in tile else value
