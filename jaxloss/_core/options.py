"""The options that all losses share: their types, and the text that `help` shows."""

import difflib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict

from jax.typing import ArrayLike

type Input = ArrayLike | Sequence[Any]
type Reduction = Literal["none", "sum", "mean", "batchmean", "weighted_mean"]
type Implementation = Literal["xla", "mosaic_gpu"] | None
type Statistic = Literal["log_prob", "logsumexp", "entropy", "prediction", "rank"]
type Axis = int | Sequence[int] | None
type AxisName = str | tuple[str, ...] | None

MEMORY_LIMIT = 1280 * 2**20


class Options(TypedDict, total=False):
    """The keyword arguments that every loss takes besides `axis`, `where` and `axis_name`."""

    reduction: Reduction
    weights: Input | None
    normalizer: Input | None
    implementation: Implementation
    memory_limit: int


_HELP = """
Shared options:
    reduction: "none", the default, gives the terms, and "sum" adds them. "mean" divides
        that by the number of unmasked terms, "weighted_mean" by their summed weights, and
        "batchmean" by the size of the first axis.
    where: A mask; True or 1 keeps. A scalar, or an array of the terms' rank. What it masks
        gives exactly 0, in the gradients too. For a loss with one term for each example, a
        mask of the predictions' rank masks classes.
    weights: Multiplies each term. A scalar, or an array of the terms' rank.
    normalizer: A scalar that divides a "sum". 0 divides by 1.
    axis: For an elementwise loss, the axes that the reduction runs over, by default all.
        For the others, the class axis or axes.
    axis_name: Inside `shard_map`, the mesh axis that the classes are split over. Those of
        an elementwise loss are its last axis.
    implementation: "xla" or "mosaic_gpu" forces a path. None takes the faster.
    memory_limit: The bytes that the blocks of `LinearLogits` may take, with what is kept of
        them for the backward pass. By default 1.25 GiB. More can spare a matmul.
"""

# What PyTorch and Keras call our options.
_FOREIGN_NAMES = {"dim": "axis", "mask": "where", "ignore_class": "ignore_index"}


def explains_options[**P, R](loss: Callable[P, R]) -> Callable[P, R]:
    """Appends the shared options to a loss's docstring, and checks its keywords."""
    loss.__doc__ = f"{inspect.getdoc(loss)}\n{_HELP}"
    return checks_keywords(loss)


def checks_keywords[**P, R](loss: Callable[P, R]) -> Callable[P, R]:
    """Answers an unknown keyword with the one that was probably meant."""
    known = list(inspect.signature(loss).parameters)
    if known[-1] == "options":
        known[-1:] = Options.__annotations__

    @functools.wraps(loss)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> R:
        for name in keywords:
            if name not in known:
                meant = difflib.get_close_matches(_FOREIGN_NAMES.get(name, name), known, 1)
                hint = f"Did you mean {meant[0]!r}?" if meant else f"It takes {', '.join(known)}."
                raise TypeError(
                    f"{loss.__name__}() got an unexpected keyword argument {name!r}. {hint}"
                )
        return loss(*arguments, **keywords)

    return checked
