"""How a loss is written down: a forward definition, a gradient rule, and its operands."""

import dataclasses
import enum
from collections.abc import Callable, Container, Mapping
from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array

from jaxloss._core.domains import Domain
from jaxloss._core.numerics import lowest
from jaxloss._core.operands import Key
from jaxloss._core.softmax import Objective


class Role(enum.Enum):
    """What an operand has one value for. Its shape, sharding and tiling follow from this."""

    LOGITS = "one for each element, as an array or as `LinearLogits`"
    ELEMENT = "one for each element"
    CLASS = "one for each class"
    EXAMPLE = "one class index for each example"
    LISTED = "several class indices for each example, padded with -1"
    TERM = "one for each term, as `weights` has"
    CONSTANT = "an array of any shape, for all"
    SCALAR = "one for all"
    SETTING = "a Python value that shapes the program"


class Term(enum.Enum):
    """What one entry of the unreduced loss is."""

    ELEMENT = "one element"
    SUM = "an example's sum of independent elements"
    ROW = "a function of all the classes of an example"


@dataclasses.dataclass(frozen=True)
class Operand:
    role: Role
    # Any other value raises an error, or under `jit` reaches the formula as NaN.
    domain: Domain | None = None
    # A plain number that changes nothing. The formula then does not get the operand.
    neutral: float | None = None
    # Whole numbers that the formula gets as Python ints, because it has a shortcut for them.
    settings: Container[int] = ()
    # Advice for a user whose array has the wrong shape or dtype.
    hint: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """The mathematics of a loss, in plain `jax.numpy`. XLA and the kernels both run it.

    For `Term.ELEMENT` and `Term.SUM`, `forward` and `rule` both take the operands by name.
    One gives each element's loss, and the other its slope in the predictions.

    For `Term.ROW`, `forward(row, **others)` reads the operands that have a class axis through
    a `Row`. It returns the terms, and what it saves for `rule(tile, cotangent, saved)`. That
    returns the gradients of one tile by name.

    Autodiff of `forward` gives the gradients that `rule` does not.
    """

    forward: Callable[..., Any]
    rule: Callable[..., Any]
    term: Term
    # The first operand is the predictions.
    operands: Mapping[str, Operand]
    # What `forward` can also give for each example, as `saved.statistic(name)`. `rule` takes
    # the cotangent of each by that name.
    statistics: tuple[str, ...] = ()
    # If the loss follows from the summaries of a softmax, given class indices: how it does.
    objective: Objective | None = None
    has_entropy_slope: bool = False
    # False if it needs more than a kernel on dense logits can lower.
    has_kernel: bool = True
    # If the loss of a row follows from those of groups of its classes: the formula that joins
    # them. `forward` then saves a `Group`.
    of_groups: "Formula | None" = None
    # Whether Optax's function of this name lines a mask of lower rank up with the classes.
    optax_masks_classes: bool = False

    def __repr__(self) -> str:
        function = self.objective or self.forward
        return f"{function.__module__}.{function.__name__}"

    @property
    def predictions(self) -> str:
        return next(iter(self.operands))

    @property
    def takes_logits(self) -> bool:
        return self.operands[self.predictions].role is Role.LOGITS


# Some classes of each operand that has a class axis. "column" holds their indices, and
# "class_mask", if it is there, whether they count.
type Tile = dict[str, Array]


class Row(Protocol):
    """All the classes of an example.

    Under XLA a tile is the whole array. In a kernel each `max` and `sum` is one sweep over
    the tiles of a row.
    """

    names: frozenset[str]
    size: int

    def max(self, of: Callable[[Tile], dict[str, Array]]) -> dict[str, Array]:
        """Maxima over the classes, no lower than `numerics.lowest`. They carry no gradient."""

    def sum(self, of: Callable[[Tile], dict[str, Array]]) -> dict[str, Array]:
        """Sums over the classes."""

    def at(self, index: Array) -> Tile:
        """The operands at one class. An index out of range reads the nearest class."""

    def replaced(self, tile: Tile, values: Array, index: Array, by: Array | float) -> Array:
        """A tile of `values`, with one class set to `by`."""
        return jnp.where(tile["column"] == index, by, values)

    def scaled(self, logits: Array, factor: Array | float) -> Array:
        """`logits * factor`. In a derivative, an infinite logit stays where it is."""
        return logits * factor

    def centred(self, *names: str) -> tuple[list[Array], list[Callable[[Tile], Array]]]:
        """For each of these logits its maximum, and a function that subtracts it from a tile.

        Masked classes become -inf, and `inf - inf` is 0.
        """

        def centring(name: str) -> Callable[[Tile], Array]:
            # Under a peak of +inf, a second step down sends the finite logits to -inf. A
            # select for each element would be slower.
            peak, is_infinite = peaks[name], peaks[name] == jnp.inf
            finite = jnp.minimum(peak, -lowest(peak.dtype))
            further = jnp.where(is_infinite, finite, 0.0)
            ceiling = jnp.where(is_infinite, jnp.zeros_like(peak), jnp.inf)
            return lambda tile: jnp.minimum((logits_of(tile, name) - finite) - further, ceiling)

        peaks = self.max(lambda tile: {name: logits_of(tile, name) for name in names})
        return [peaks[name] for name in names], [centring(name) for name in names]

    def rank(self, labels: Array) -> Array:
        """How many other unmasked classes score as high or higher; `size` if any score is NaN."""
        raise TypeError("No kernel's row has a rank.")

    def top_k(self, k: int) -> tuple[Array, Array]:
        """Along the last axis, padded with -inf and -1."""
        raise TypeError("No kernel's row has a top k.")

    def argmax(self, peak: Array) -> Array:
        """The first class whose logit is `peak`."""

        def negated(tile: Tile) -> dict[str, Array]:
            column = tile["column"].astype(peak.dtype)
            return {"first": jnp.where(logits_of(tile) < peak, -jnp.inf, -column)}

        first = -self.max(negated)["first"]
        return jnp.where(first < self.size, first, 0.0)


def unmasked(tile: Tile, value: Array, otherwise: float = 0) -> Array:
    """`value`, with `otherwise` in the classes that do not count."""
    return jnp.where(tile[Key.CLASS_MASK], value, otherwise) if Key.CLASS_MASK in tile else value


def logits_of(tile: Tile, name: str = "logits") -> Array:
    return unmasked(tile, tile[name], -jnp.inf)


def class_weights_of(tile: Tile) -> Array:
    return unmasked(tile, tile.get("class_weights", jnp.ones_like(tile["logits"])))


class Group(Protocol):
    """What `forward` saves if the formula has `of_groups`, and its row is a group of classes.

    `of_groups` takes each group as one class, with the group's own loss as "within". Besides
    the gradient of each of its logits `name`, its rule gives `f"{name} within"`: the factor
    that the groups' own gradients of that name get.
    """

    def merged(self, tile: Tile) -> dict[str, tuple[Array, Array]]:
        """For each side, the group's logit less its peak, and that logit's slopes in the tile."""
