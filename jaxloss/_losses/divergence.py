"""Kullback-Leibler divergences."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from jaxloss._formulas import probabilities, softmax
from jaxloss._inputs import arrays, values
from jaxloss._inputs.entry import entry
from jaxloss._terms import ClassTerms
from jaxloss._types import AxisName, Implementation, Input, Reduction


def kl_divergence(
    log_predictions: Input,
    targets: Input,
    *,
    log_target: bool = False,
    reduction: Reduction = "none",
    weights: Input | None = None,
    where: Input | None = None,
    normalizer: Input | None = None,
    axis: int | Sequence[int] | None = -1,
    axis_name: AxisName = None,
) -> Array:
    """KL divergence from log-probabilities to targets, as PaddlePaddle's `kldiv_loss`.

    One term is `sum(t * (log(t) - x))`. Where `t <= 0`, the value and both gradients are
    0. `axis=()` sums nothing, which is Paddle's and PyTorch's elementwise form.

    Args:
        log_predictions: Log-probabilities, `[..., C]`.
        targets: Probabilities, `[..., C]`.
        log_target: Whether `targets` holds log-probabilities.

    Returns:
        One term for each example, or a scalar after a reduction.

    Examples:
        >>> print(jaxloss.kl_divergence([0.0, -jnp.inf], [1.0, 0.0]))
        0.0
    """
    return _kl_divergence(
        formula=probabilities.kl_of_log_targets if log_target else probabilities.kl,
        log_predictions=log_predictions,
        targets=targets,
        reduction=reduction,
        weights=weights,
        where=where,
        normalizer=normalizer,
        axis=axis,
        axis_name=axis_name,
    )


def softmax_kl_divergence(
    logits: Input,
    target_logits: Input,
    *,
    temperature: Input = 1.0,
    reduction: Reduction = "none",
    weights: Input | None = None,
    where: Input | None = None,
    normalizer: Input | None = None,
    axis: int | Sequence[int] | None = -1,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """The distillation loss, straight from both models' logits.

    One term is `KL(softmax(target_logits / T) ‖ softmax(logits / T))`. It is never
    negative and is not multiplied by `T ** 2`; pass `weights=T**2` for that. Gradients
    reach all three arguments. Swap the first two for the reverse divergence.

    Args:
        logits: The student, `[..., C]`.
        target_logits: The teacher, `[..., C]`. Both may be padded with -inf.
        temperature: A scalar above 0.

    Returns:
        One term for each example, or a scalar after a reduction.

    Examples:
        >>> print(f"{jaxloss.softmax_kl_divergence([0.0, 0.0], [0.0, -120.0]):.4f}")
        0.6931
    """
    return _softmax_kl_divergence(
        logits=logits,
        target_logits=target_logits,
        temperature=values.option("temperature", temperature, values.POSITIVE, neutral=1),
        reduction=reduction,
        weights=weights,
        where=where,
        normalizer=normalizer,
        axis=axis,
        axis_name=axis_name,
        implementation=implementation,
    )


@entry
def _kl_divergence(
    formula: Callable[..., Any], log_predictions: Any, targets: Any, **options: Any
) -> tuple[Array, values.Findings]:
    log_predictions = arrays.predictions("log_predictions", log_predictions)
    terms = ClassTerms(log_predictions, implementation="xla", **options)
    terms.add_dense("targets", "targets", targets)
    return terms.reduce(formula, row=False)


@entry
def _softmax_kl_divergence(
    logits: Any, target_logits: Any, temperature: Any, **options: Any
) -> tuple[Array, values.Findings]:
    terms = ClassTerms(arrays.predictions("logits", logits), **options)
    terms.add_dense("targets", "target_logits", arrays.predictions("target_logits", target_logits))
    terms.add_scalar("temperature", "temperature", temperature, values.POSITIVE)
    return terms.reduce(softmax.kl, row=True)
