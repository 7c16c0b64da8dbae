"""The options that all losses share: their types, and the text that `help` shows."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict, TypeVar

from jax.typing import ArrayLike

Input = ArrayLike | Sequence[Any]
Reduction = Literal["none", "sum", "mean", "batchmean", "weighted_mean"]
Implementation = Literal["xla", "mosaic_gpu"] | None
Statistic = Literal["log_prob", "logsumexp", "entropy", "prediction"]
Axis = int | Sequence[int] | None
AxisName = str | tuple[str, ...] | None


class Options(TypedDict, total=False):
    """The keyword arguments that every loss takes besides `axis`, `where` and `axis_name`."""

    reduction: Reduction
    weights: Input | None
    normalizer: Input | None
    implementation: Implementation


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
    axis_name: Inside `shard_map`, the mesh axis that the classes are split over.
    implementation: "xla" or "mosaic_gpu" forces a path. None takes the faster.
"""

_Function = TypeVar("_Function", bound=Callable[..., Any])


def explains_options(loss: _Function) -> _Function:
    """Appends the shared options to a loss's docstring."""
    loss.__doc__ = f"{inspect.getdoc(loss)}\n{_HELP}"
    return loss
