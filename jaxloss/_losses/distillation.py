"""Cross-entropy and the divergence from a teacher, in one pass over the student's logits."""

from __future__ import annotations

from typing import Any, NamedTuple, Unpack

from jax import Array

from jaxloss._core.domains import FRACTION
from jaxloss._core.formula import Formula, Operand, Role, Row, Term, Tile
from jaxloss._core.linear_logits import LinearLogits
from jaxloss._core.numerics import times
from jaxloss._core.options import Axis, AxisName, Input, Options, explains_options
from jaxloss._losses.divergence import SOFTMAX_KL
from jaxloss._losses.one_label import INTEGER
from jaxloss._pipeline.loss import compute


@explains_options
def distillation_loss(
    logits: Input | LinearLogits,
    target_logits: Input | LinearLogits,
    labels: Input,
    *,
    label_share: Input = 0.5,
    temperature: Input = 1.0,
    ignore_index: int | None = None,
    axis: Axis = -1,
    where: Input | None = None,
    axis_name: AxisName = None,
    **options: Unpack[Options],
) -> Array:
    """Learns from labels and from a teacher at once, so that the two share their matmuls.

    One term is `label_share * CE + (1 - label_share) * T ** 2 * KL`. `CE` is
    `softmax_cross_entropy_with_integer_labels`, which has no temperature, and `KL` is
    `softmax_kl_divergence` at `T`.

    Args:
        logits: The student, `[..., C]`.
        target_logits: The teacher, `[..., C]`.
        labels: Class indices in [0, C), `[...]` or with the class axis at size 1.
        label_share: A scalar in [0, 1].
        temperature: A scalar above 0.
        ignore_index: Examples with this label are masked, in both parts.

    Returns:
        One term for each example, or a scalar after a reduction.

    Examples:
        >>> print(f"{jaxloss.distillation_loss([0.0, 0.0], [0.0, 0.0], 1):.4f}")
        0.3466
    """
    return compute(_DISTILLATION, **locals())


class _Saved(NamedTuple):
    hard: Any
    soft: Any
    hard_weight: Array
    soft_weight: Array


def _forward(
    row: Row, labels: Array, label_share: Array, temperature: Array | None = None
) -> tuple[Array, _Saved]:
    hard, of_hard = INTEGER.forward(row, labels)
    soft, of_soft = SOFTMAX_KL.forward(row, temperature)
    weight = (1.0 - label_share) * (1.0 if temperature is None else temperature * temperature)
    loss = times(label_share, hard) + times(weight, soft)
    return loss, _Saved(of_hard, of_soft, label_share, weight)


def _rule(tile: Tile, cotangent: Array, saved: _Saved) -> dict[str, Array]:
    hard = INTEGER.rule(tile, cotangent * saved.hard_weight, saved.hard)
    soft = SOFTMAX_KL.rule(tile, cotangent * saved.soft_weight, saved.soft)
    return {"logits": hard["logits"] + soft["logits"], "target_logits": soft["target_logits"]}


_DISTILLATION = Formula(
    _forward,
    _rule,
    Term.ROW,
    {
        **SOFTMAX_KL.operands,
        "labels": INTEGER.operands["labels"],
        "label_share": Operand(Role.SCALAR, FRACTION),
    },
)
