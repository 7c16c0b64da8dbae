"""PaddlePaddle's and Caffe2's cross-entropies on probabilities.

Their floors flatten the value but not the gradient, which is why they need a rule.
"""

from __future__ import annotations

from typing import Unpack

import jax.numpy as jnp
from jax import Array

from jaxloss._core.domains import BINARY_LABEL, CLASS_MASS, ROUNDING, Domain
from jaxloss._core.formula import Formula, Operand, Role, Row, Term, Tile, unmasked
from jaxloss._core.numerics import at_least, log, log1p_unit, reciprocal
from jaxloss._core.options import Axis, AxisName, Input, Options, explains_options
from jaxloss._losses.softmax import mass_of, poison_of_labels
from jaxloss._pipeline import arguments
from jaxloss._pipeline.loss import compute

PADDLE_LOG_FLOOR = -100.0
PADDLE_VARIANCE_FLOOR = 1e-12
CAFFE2_PROBABILITY_FLOOR = 1e-20

_PROBABILITY = Domain(
    "in [0, 1]", 0.0, 1.0, hint="If these are logits, use sigmoid_binary_cross_entropy."
)
_CLASS_PROBABILITY = Domain(
    "in [0, 1]",
    -ROUNDING,
    1 + ROUNDING,
    hint="If these are logits, use a softmax_cross_entropy loss.",
)


@explains_options
def binary_cross_entropy(
    probs: Input,
    labels: Input,
    *,
    axis: Axis = None,
    where: Input | None = None,
    axis_name: AxisName = None,
    **options: Unpack[Options],
) -> Array:
    """Binary cross-entropy on probabilities, as PaddlePaddle's `bce_loss`.

    One term is `(y - 1) * max(log(1 - p), -100) - y * max(log(p), -100)`, and its
    gradient in `p` is `(p - y) / max(p * (1 - p), 1e-12)`. If you have the logits,
    prefer `sigmoid_binary_cross_entropy`: a saturated sigmoid passes no gradient on.

    Args:
        probs: In [0, 1], any shape.
        labels: In [0, 1], with the shape of `probs` or a scalar.

    Returns:
        The shape of `probs`, less the axes that `reduction` runs over.

    Examples:
        >>> loss, slope = jax.value_and_grad(jaxloss.binary_cross_entropy)(0.0, 1)
        >>> print(f"{loss:g} {slope:g}")
        100 -1e+12
    """
    return compute(_BINARY, **locals())


def _binary_forward(probs: Array, labels: Array) -> Array:
    # One logarithm and a series give both logs. The rarer outcome's probability is exact.
    likely = probs > 0.5
    rare = jnp.where(likely, 1 - probs, probs)
    log_rare = jnp.where(rare == 0, -jnp.inf, log(jnp.where(rare == 0, 1.0, rare)))
    log_rare = at_least(log_rare, PADDLE_LOG_FLOOR)
    log_common = -log1p_unit(rare * reciprocal(1 - rare))
    log_p, log_q = jnp.where(likely, log_common, log_rare), jnp.where(likely, log_rare, log_common)
    y = labels.astype(probs.dtype)
    return (y - 1) * log_q - y * log_p


def _binary_rule(probs: Array, labels: Array) -> Array:
    variance = at_least(probs * (1 - probs), PADDLE_VARIANCE_FLOOR)
    return (probs - labels.astype(probs.dtype)) / variance


_BINARY = Formula(
    _binary_forward,
    _binary_rule,
    Term.ELEMENT,
    {"probs": Operand(Role.ELEMENT, _PROBABILITY), "labels": Operand(Role.ELEMENT, BINARY_LABEL)},
)


@explains_options
def label_cross_entropy(
    probs: Input,
    labels: Input,
    *,
    ignore_index: int | None = None,
    axis: Axis = -1,
    where: Input | None = None,
    axis_name: AxisName = None,
    **options: Unpack[Options],
) -> Array:
    """Cross-entropy of class probabilities and integer labels, as Caffe2's `LabelCrossEntropy`.

    One term is `-log(max(p[label], 1e-20))`. Its gradient is `-1 / max(p[label], 1e-20)`
    at the label and 0 elsewhere. Under `jit` only `p[label]` is read, so only it can make
    the term NaN.

    Args:
        probs: In [0, 1], `[..., C]`.
        labels: Class indices in [0, C), `[...]` or `[..., 1]`.
        ignore_index: Examples with this label are masked.

    Returns:
        One term for each example, or a scalar after a reduction.

    Examples:
        >>> print(f"{jaxloss.label_cross_entropy([0.25, 0.75], 0):.4f}")
        1.3863
    """
    return compute(_LABEL, **locals())


def _label_forward(row: Row, labels: Array) -> tuple[Array, tuple[Array, Array]]:
    own = row.at(labels)["probs"]
    return _surprise(own), (labels, own)


def _label_rule(tile: Tile, cotangent: Array, saved: tuple[Array, Array]) -> dict[str, Array]:
    labels, own = saved
    return {"probs": cotangent * jnp.where(tile["column"] == labels, _surprise_slope(own), 0.0)}


_LABEL = Formula(
    _label_forward,
    _label_rule,
    Term.ROW,
    {
        "probs": Operand(Role.ELEMENT, _CLASS_PROBABILITY),
        "labels": Operand(Role.EXAMPLE, hint="For dense labels use categorical_cross_entropy."),
    },
)


@explains_options
def categorical_cross_entropy(
    probs: Input,
    labels: Input,
    *,
    axis: Axis = -1,
    where: Input | None = None,
    axis_name: AxisName = None,
    **options: Unpack[Options],
) -> Array:
    """Cross-entropy of class probabilities and dense labels, as Caffe2's `CrossEntropy`.

    One term is `-sum(y * log(max(p, 1e-20)))`, and its gradient is `-y / max(p, 1e-20)`.

    Args:
        probs: In [0, 1], `[..., C]`.
        labels: At least 0, `[..., C]`. They need not sum to 1.

    Returns:
        One term for each example, or a scalar after a reduction.

    Examples:
        >>> print(f"{jaxloss.categorical_cross_entropy([0.25, 0.75], [0.5, 0.5]):.4f}")
        0.8370
    """
    return compute(_CATEGORICAL, **locals())


def _categorical_forward(row: Row) -> tuple[Array, Array]:
    def summands(tile: Tile) -> dict[str, Array]:
        y = mass_of(tile, tile["probs"])
        return {"loss": unmasked(tile, y * _surprise(tile["probs"])), "mass": unmasked(tile, y)}

    sums = row.sum(summands)
    valid = poison_of_labels(row, sums["mass"])
    return valid * sums["loss"], valid


def _categorical_rule(tile: Tile, cotangent: Array, valid: Array) -> dict[str, Array]:
    probs = tile["probs"]
    return {"probs": (valid * cotangent) * (mass_of(tile, probs) * _surprise_slope(probs))}


_CATEGORICAL = Formula(
    _categorical_forward,
    _categorical_rule,
    Term.ROW,
    {
        "probs": Operand(Role.ELEMENT, _CLASS_PROBABILITY),
        "labels": Operand(Role.ELEMENT, CLASS_MASS, hint="For indices use label_cross_entropy."),
    },
)


def _surprise(probs: Array) -> Array:
    return -log(at_least(probs, CAFFE2_PROBABILITY_FLOOR))


def _surprise_slope(probs: Array) -> Array:
    # The derivative of a quotient squares its divisor, and 1e-20 squared is 0 in float32.
    lift = 2.0**40
    return -lift / (lift * at_least(probs, CAFFE2_PROBABILITY_FLOOR))


def make_two_class(probs: Input) -> Array:
    """Stacks `1 - p` and `p` on a new last axis, as Caffe2's `MakeTwoClass`.

    Args:
        probs: Any shape `[...]`. The range is not checked.

    Returns:
        `[..., 2]`, in float32 or wider, so that `1 - p` is not rounded to half precision.

    Examples:
        >>> print(jaxloss.make_two_class([0.25, 1.0]))
        [[0.75 0.25]
         [0.   1.  ]]
    """
    p = arguments.floats("probs", arguments.as_array("probs", probs))
    p = p.astype(arguments.arithmetic_dtype([p]))
    return jnp.stack([1 - p, p], axis=-1)
