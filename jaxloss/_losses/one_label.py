"""Softmax losses with one class index for each example.

Each is an `Objective` on the summaries of `_core/softmax.py`. This file takes those from dense
logits, and `_backends/head` from a layer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Unpack, get_args

import jax.numpy as jnp
from jax import Array

from jaxloss._core.domains import FINITE, NOT_NEGATIVE
from jaxloss._core.formula import (
    Formula,
    Operand,
    Role,
    Row,
    Term,
    Tile,
    class_weights_of,
    unmasked,
)
from jaxloss._core.linear_logits import LinearLogits
from jaxloss._core.negatives import MARGIN
from jaxloss._core.numerics import exp, finite, lowest, power, surprise_per_miss, times
from jaxloss._core.options import Axis, AxisName, Input, Options, Statistic, explains_options
from jaxloss._core.softmax import Entropy, LogitGrad, Objective, Slopes, Softmax, Uniform, at_listed
from jaxloss._losses.softmax import (
    WEIGHTS_AND_SMOOTHING,
    apart_from_peak,
    cross_entropy,
    excess_of,
    share_of_each_class,
)
from jaxloss._pipeline.loss import compute


@explains_options
def softmax_cross_entropy_with_integer_labels(
    logits: Input | LinearLogits,
    labels: Input,
    axis: Axis = -1,
    where: Input | None = None,
    *,
    class_weights: Input | None = None,
    label_smoothing: Input = 0.0,
    ignore_index: int | None = None,
    z_loss: Input = 0.0,
    exclude: Input | None = None,
    class_ids: Input | None = None,
    margin: Input | None = None,
    statistics: Sequence[Statistic] | None = None,
    axis_name: AxisName = None,
    **options: Unpack[Options],
) -> Any:
    """`softmax_cross_entropy` with one-hot labels, which are never built.

    One term is `-log_softmax(x)[label] + z_loss * logsumexp(x) ** 2`.

    Args:
        logits: `[..., C]`.
        labels: Class indices in [0, C), `[...]` or with the class axis at size 1. With a
            tuple `axis` they index the flattened classes.
        class_weights: `[C]`. They enter the divisor of `"weighted_mean"`, not of `"mean"`.
        label_smoothing: `s` in [0, 1] moves that share of the label evenly onto the
            unmasked classes.
        ignore_index: Examples with this label are masked.
        z_loss: At least 0. Keeps the logits from drifting by pulling `logsumexp` to 0.
        exclude: `[..., K]` class indices, padded with -1, that are masked for that example,
            such as seen items. The label never is.
        class_ids: `[C]` integers. Any other class with the label's id is masked.
        margin: Finite; a scalar, or one for each example. It is taken off the label's logit.
        statistics: Names among `"log_prob"` (of the label), `"logsumexp"`, `"entropy"`,
            `"prediction"` (the first argmax) and `"rank"` (how many other classes score at
            least as high as the label). Each has one value for each example, free of weights,
            smoothing, `z_loss` and `margin`. A masked example gets 0, but a rank of C. The
            float ones are differentiable.

    Returns:
        One term for each example, or a scalar after a reduction. With `statistics`, a pair
        of that and a dict, as `has_aux=True` expects.

    Examples:
        >>> loss = jaxloss.softmax_cross_entropy_with_integer_labels(
        ...     jnp.zeros((3, 4)), [2, -100, 0], ignore_index=-100, reduction="mean"
        ... )
        >>> print(f"{loss:.4f}")
        1.3863
    """
    given: dict[str, Any] = dict(locals())
    if given.pop("margin") is None:
        return compute(INTEGER, **given)
    alone: dict[str, Any] = given | {"margin": margin, "statistics": None}
    loss = compute(INTEGER, **alone)
    if statistics is None:
        return loss
    # One softmax cannot hold both: a large margin would make the other underflow.
    summed = options | {"reduction": "sum"}
    return loss, compute(INTEGER, **given | {"options": summed})[1]


class _Saved(NamedTuple):
    row: Row
    labels: Array
    logits: Callable[[Tile], Array]  # Less their maximum.
    others: Callable[[Tile], Array]  # The exponentials, with 0 at the label.
    softmax: Softmax
    slopes: Slopes

    def statistic(self, name: str) -> Array:
        return self.softmax.statistic(name)


def _forward(
    objective: Objective, row: Row, labels: Array, statistics: Sequence[str] = (), **options: Array
) -> tuple[Array, _Saved]:
    """Takes the summaries of dense logits."""
    (peak,), (logits,) = row.centred("logits")
    smooths = "label_smoothing" in options

    def others(tile: Tile) -> Array:
        return row.replaced(tile, exp(logits(tile)), labels, 0.0)

    def summands(tile: Tile) -> dict[str, Array]:
        x, found = logits(tile), {"rest": others(tile)}
        if "entropy" in statistics:
            found.update(apart_from_peak(x), drop=exp(x) * -finite(x))
        if smooths and "class_weights" in tile:
            weights = class_weights_of(tile)
            # The mass shows an infinite weight. Here it would be NaN at the peak.
            found.update(mass=weights, gap=times(jnp.minimum(weights, -lowest(x.dtype)), -x))
        elif smooths:
            found.update(gap=unmasked(tile, -x))
        return found

    sums, at_label, uniform = row.sum(summands), row.at(labels), None
    if smooths:
        share = share_of_each_class(row, one := jnp.ones_like(options["label_smoothing"]))
        uniform = Uniform(
            share * sums["gap"], share * sums["mass"] if "mass" in sums else one, share
        )
    softmax = Softmax(
        peak,
        listed := logits(at_label),
        class_weights_of(at_label),
        exp(listed),
        sums["rest"],
        Entropy(0.0, excess_of(sums), sums["drop"]) if "entropy" in statistics else None,
        uniform,
        row.argmax(peak) if "prediction" in statistics else None,
        row.rank(labels) if "rank" in statistics else None,
    )
    terms, slopes = objective(softmax, **options)
    return terms, _Saved(row, labels, logits, others, softmax, slopes)


def _rule(tile: Tile, cotangent: Array, saved: _Saved, **of_statistics: Array) -> dict[str, Array]:
    slopes = saved.slopes.pulled_back(cotangent, **of_statistics)
    dz = LogitGrad.of(saved.softmax, slopes, slopes.log_probs)
    elsewhere = dz.along(saved.others(tile), saved.logits(tile))
    gradient = saved.row.replaced(tile, elsewhere, saved.labels, at_listed(saved.softmax, slopes))
    if dz.gamma is not None:
        weights = class_weights_of(tile)
        gradient -= times(dz.gamma, weights) if "class_weights" in tile else dz.gamma * weights
    return {"logits": gradient}


def one_label_formula(objective: Objective, options: dict[str, Operand], **traits: Any) -> Formula:
    labels = Operand(Role.EXAMPLE, hint="For dense labels use softmax_cross_entropy.")
    operands = {
        "logits": Operand(Role.LOGITS),
        "labels": labels,
        "statistics": Operand(Role.SETTING),
    }
    return Formula(
        partial(_forward, objective),
        _rule,
        Term.ROW,
        operands | options,
        get_args(Statistic.__value__),
        objective,
        **traits,
    )


INTEGER = one_label_formula(
    cross_entropy,
    WEIGHTS_AND_SMOOTHING
    | {"z_loss": Operand(Role.SCALAR, NOT_NEGATIVE, neutral=0), MARGIN: Operand(Role.TERM, FINITE)},
)


@explains_options
def softmax_focal_loss(
    logits: Input | LinearLogits,
    labels: Input,
    *,
    gamma: Input = 2.0,
    class_weights: Input | None = None,
    ignore_index: int | None = None,
    axis: Axis = -1,
    where: Input | None = None,
    axis_name: AxisName = None,
    **options: Unpack[Options],
) -> Array:
    """Softmax cross-entropy that turns away from easy examples.

    One term is `-(1 - p) ** gamma * log(p)`, where `p` is the label's probability. The
    gradient is finite for every `gamma`.

    Args:
        logits: `[..., C]`.
        labels: Class indices in [0, C), `[...]` or with the class axis at size 1.
        gamma: A scalar, at least 0. 0 gives plain cross-entropy.
        class_weights: `[C]`. They enter the divisor of `"weighted_mean"`, not of `"mean"`.
        ignore_index: Examples with this label are masked.

    Returns:
        One term for each example, or a scalar after a reduction.

    Examples:
        >>> print(f"{jaxloss.softmax_focal_loss([0.0, 0.0], 1):.4f}")
        0.1733
    """
    return compute(_FOCAL, **locals())


def _focal(softmax: Softmax, gamma: Array) -> tuple[Array, Slopes]:
    nll, miss = -softmax.log_probs, softmax.missing
    focus = softmax.weights * power(miss, gamma)
    hit = times(softmax.own / softmax.total, surprise_per_miss(nll, miss))
    return times(focus, nll), Slopes(-focus * (1.0 + gamma * hit))


_FOCAL = one_label_formula(
    _focal, {"gamma": Operand(Role.SCALAR, NOT_NEGATIVE), "class_weights": Operand(Role.CLASS)}
)
