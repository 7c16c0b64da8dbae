"""Kullback-Leibler and Jensen-Shannon divergences."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Unpack

import jax.numpy as jnp
from jax import Array

from jaxloss._core.domains import POSITIVE, ROUNDING, Domain
from jaxloss._core.formula import Formula, Operand, Role, Row, Term, Tile
from jaxloss._core.linear_logits import LinearLogits
from jaxloss._core.numerics import at_least, exp, log, log1p, poison
from jaxloss._core.options import Axis, AxisName, Input, Options, explains_options
from jaxloss._pipeline.loss import compute


@explains_options
def kl_divergence(
    log_predictions: Input,
    targets: Input,
    axis: Axis = -1,
    where: Input | None = None,
    *,
    log_target: bool = False,
    skip_negative_targets: bool = False,
    axis_name: AxisName = None,
    **options: Unpack[Options],
) -> Array:
    """KL divergence from log-probabilities to targets, as PaddlePaddle's `kldiv_loss`.

    One term is `sum(t * (log(t) - x))`. Where `t` is 0, the value and both gradients are
    0. `axis=()` sums nothing, which is Paddle's and PyTorch's elementwise form. A `where` that
    could mask either the examples or, as in Optax, the classes needs the predictions' rank.

    Args:
        log_predictions: Log-probabilities, `[..., C]`.
        targets: Probabilities, `[..., C]`.
        log_target: Whether `targets` holds log-probabilities.
        skip_negative_targets: Treats a negative target as 0, as Paddle does. Otherwise it
            is invalid, because it usually means that `log_target` was forgotten.

    Returns:
        One term for each example, or a scalar after a reduction.

    Examples:
        >>> print(jaxloss.kl_divergence([0.0, -jnp.inf], [1.0, 0.0]))
        0.0
    """
    return compute(_KL_OF_ANY_TARGET if log_target or skip_negative_targets else _KL, **locals())


def _kl_forward(log_predictions: Array, targets: Array, **flags: bool) -> Array:
    present, mass, log_mass = _target(targets.astype(log_predictions.dtype), **flags)
    return jnp.where(present, mass * (log_mass - jnp.where(present, log_predictions, 0.0)), 0.0)


def _kl_rule(log_predictions: Array, targets: Array, **flags: bool) -> Array:
    present, mass, _ = _target(targets.astype(log_predictions.dtype), **flags)
    return jnp.where(present, -mass, 0.0)


def _target(targets: Array, log_target: bool = False, **_: bool) -> tuple[Array, Array, Array]:
    """Where the target has mass, that mass, and its log. NaN has mass, so that it shows."""
    if log_target:
        present = exp(targets) != 0
        log_mass = jnp.where(present, targets, 0.0)
        return present, exp(log_mass), log_mass
    present = ~(targets <= 0)
    mass = jnp.where(present, targets, 1.0)
    return present, mass, log(mass)


def _kl_formula(targets: Domain | None) -> Formula:
    flags = dict.fromkeys(["log_target", "skip_negative_targets"], Operand(Role.SETTING))
    arrays = {"log_predictions": Operand(Role.ELEMENT), "targets": Operand(Role.ELEMENT, targets)}
    return Formula(_kl_forward, _kl_rule, Term.SUM, arrays | flags, optax_masks_classes=True)


_KL = _kl_formula(
    Domain("at least 0", -ROUNDING, hint="If these are log-probabilities, pass log_target=True.")
)
_KL_OF_ANY_TARGET = _kl_formula(None)


@explains_options
def softmax_kl_divergence(
    logits: Input | LinearLogits,
    target_logits: Input | LinearLogits,
    *,
    temperature: Input = 1.0,
    axis: Axis = -1,
    where: Input | None = None,
    axis_name: AxisName = None,
    **options: Unpack[Options],
) -> Array:
    """The distillation loss, straight from both models' logits.

    One term is `KL(softmax(target_logits / T) ‖ softmax(logits / T))`. It is never
    negative and is not multiplied by `T ** 2`; pass `weights=T**2` for that. Gradients
    reach all three arguments. Swap the first two for the reverse divergence.

    Args:
        logits: The student, `[..., C]`.
        target_logits: The teacher, `[..., C]`. Both may be padded with -inf, but a teacher
            with nothing else is no distribution, and gives NaN.
        temperature: A scalar above 0.

    Returns:
        One term for each example, or a scalar after a reduction.

    Examples:
        >>> print(f"{jaxloss.softmax_kl_divergence([0.0, 0.0], [0.0, -120.0]):.4f}")
        0.6931
    """
    return compute(SOFTMAX_KL, **locals())


class _Pair(NamedTuple):
    """A tile of the student `q` and of the teacher `p`, each with a peak of 1."""

    log_q: Array
    log_p: Array
    q: Array
    p: Array
    log_ratio: Array  # log(p / q), and 0 where p is.


def _pairing(row: Row, inverse_temperature: Array | float) -> Callable[[Tile], _Pair]:
    _, (student, teacher) = row.centred("logits", "target_logits")

    def pair(tile: Tile) -> _Pair:
        log_q, log_p = (row.scaled(side(tile), inverse_temperature) for side in (student, teacher))
        p = exp(log_p)
        log_ratio = log_p - log_q + tile["within"] if "within" in tile else log_p - log_q
        return _Pair(log_q, log_p, exp(log_q), p, jnp.where(p == 0, 0.0, log_ratio))

    return pair


class _KLSaved(NamedTuple):
    pair: Callable[[Tile], _Pair]
    q_factor: Array
    p_factor: Array
    gap: Array
    # The ratio of the totals is `whole + part`, with `whole` either 0 or 1.
    whole: Array
    part: Array
    sums: dict[str, Array]
    inverse_temperature: Array | float

    def merged(self, tile: Tile) -> dict[str, tuple[Array, Array]]:
        def side(exponentials: Array, total: Array) -> tuple[Array, Array]:
            return log(total) / self.inverse_temperature, exponentials * (
                1.0 / at_least(total, 1.0)
            )

        pair = self.pair(tile)
        return {
            "logits": side(pair.q, self.sums["q"]),
            "target_logits": side(pair.p, self.sums["p"]),
        }


def _softmax_kl_forward(row: Row, temperature: Array | None = None) -> tuple[Array, _KLSaved]:
    inverse_temperature = 1.0 if temperature is None else 1.0 / temperature
    pair = _pairing(row, inverse_temperature)

    def summands(tile: Tile) -> dict[str, Array]:
        _, _, q, p, log_ratio = pair(tile)
        return {"q": q, "p": p, "surplus": q - p, "gap": p * log_ratio}

    sums = row.sum(summands)
    q_total, p_total = at_least(sums["q"], 1.0), sums["p"] * poison(sums["p"] > 0, sums["p"])
    gap, ratio, surplus = sums["gap"] / p_total, q_total / p_total, sums["surplus"] / p_total
    # Totals that nearly agree are compared through the sum of the differences.
    near = jnp.abs(surplus) < 0.25
    loss = gap + jnp.where(near, log1p(jnp.where(near, surplus, 0.0)), log(ratio))
    whole, part = near.astype(ratio.dtype), jnp.where(near, surplus, ratio)
    saved = _KLSaved(
        pair,
        inverse_temperature / q_total,
        inverse_temperature / p_total,
        gap,
        whole,
        part,
        sums,
        inverse_temperature,
    )
    return at_least(loss, 0.0), saved


def _softmax_kl_rule(tile: Tile, cotangent: Array, saved: _KLSaved) -> dict[str, Array]:
    pair = saved.pair(tile)
    student = ((pair.q - saved.whole * pair.p) - saved.part * pair.p) * (cotangent * saved.q_factor)
    # An infinite divergence stays infinite under any small change of the target.
    deviation = jnp.where(saved.gap == jnp.inf, 0.0, pair.log_ratio - saved.gap)
    teacher = pair.p * deviation * (cotangent * saved.p_factor)
    return _with_temperature(student, pair.log_q, teacher, pair.log_p)


def _groups_rule(tile: Tile, cotangent: Array, saved: _KLSaved) -> dict[str, Array]:
    """By the chain rule of the divergence, a group counts with the teacher's mass on it."""
    mass = saved.pair(tile).p * (cotangent / saved.sums["p"])
    return _softmax_kl_rule(tile, cotangent, saved) | {
        "logits within": mass,
        "target_logits within": jnp.where(saved.gap == jnp.inf, 0.0, mass),
    }


def _with_temperature(
    student: Array, log_q: Array, teacher: Array, log_p: Array
) -> dict[str, Array]:
    """The gradients of both logits, and what follows from them for the temperature."""
    log_q, log_p = (jnp.where(x == -jnp.inf, 0.0, x) for x in (log_q, log_p))
    temperature = -student * log_q - teacher * log_p
    return {"logits": student, "target_logits": teacher, "temperature": temperature}


_STUDENT_AND_TEACHER = {
    "logits": Operand(Role.LOGITS),
    "target_logits": Operand(
        Role.LOGITS,
        hint="If the two models pad one vocabulary to different widths, cut both to its real "
        "size n: logits[..., :n], or kernel[:, :n] and bias[:n] in LinearLogits.",
    ),
    "temperature": Operand(Role.SCALAR, POSITIVE, neutral=1),
}
_KL_OF_GROUPS = Formula(
    _softmax_kl_forward,
    _groups_rule,
    Term.ROW,
    _STUDENT_AND_TEACHER | {"within": Operand(Role.ELEMENT)},
)
SOFTMAX_KL = Formula(
    _softmax_kl_forward, _softmax_kl_rule, Term.ROW, _STUDENT_AND_TEACHER, of_groups=_KL_OF_GROUPS
)


@explains_options
def softmax_js_divergence(
    logits: Input | LinearLogits,
    target_logits: Input | LinearLogits,
    *,
    beta: Input = 0.5,
    temperature: Input = 1.0,
    axis: Axis = -1,
    where: Input | None = None,
    axis_name: AxisName = None,
    **options: Unpack[Options],
) -> Array:
    """The generalised Jensen-Shannon divergence, straight from both models' logits.

    One term is `beta * KL(p ‖ m) + (1 - beta) * KL(q ‖ m)`, where `p` is the softmax of
    `target_logits / T`, `q` that of `logits / T`, and `m = beta * p + (1 - beta) * q`. It is
    finite even where only one of them has mass. Gradients reach all four arguments.

    Args:
        logits: The student, `[..., C]`.
        target_logits: The teacher, `[..., C]`. Both may be padded with -inf.
        beta: A scalar between 0 and 1, both excluded.
        temperature: A scalar above 0.

    Returns:
        One term for each example, or a scalar after a reduction.

    Examples:
        >>> print(f"{jaxloss.softmax_js_divergence([0.0, -jnp.inf], [-jnp.inf, 0.0]):.4f}")
        0.6931
    """
    return compute(_JS, **locals())


class _JSSaved(NamedTuple):
    # Of a tile: for the student and then the teacher, `log(x)`, `x` and `log(x / m)`.
    sides: Callable[[Tile], list[tuple[Array, Array, Array]]]
    divergences: list[Array]
    shares: list[Array]


def _js_forward(row: Row, beta: Array, temperature: Array | None = None) -> tuple[Array, _JSSaved]:
    inverse_temperature = 1.0 if temperature is None else 1.0 / temperature
    _, (student, teacher) = row.centred("logits", "target_logits")

    def cooled(logits: Array) -> Array:
        # The floor has an exponential of 0, and keeps that from meeting an infinity.
        return jnp.maximum(row.scaled(logits, inverse_temperature), -1e30)

    totals = row.sum(
        lambda tile: {"q": exp(cooled(student(tile))), "p": exp(cooled(teacher(tile)))}
    )
    q_offset = log(at_least(totals["q"], 1.0))
    p_offset = log(totals["p"]) * poison(totals["p"] > 0, totals["p"])

    def sides(tile: Tile) -> list[tuple[Array, Array, Array]]:
        log_q, log_p = cooled(student(tile)) - q_offset, cooled(teacher(tile)) - p_offset
        q, p = exp(log_q), exp(log_p)
        log_m = log(beta * p + ((1.0 - beta) * q + 1e-30))
        return [(log_q, q, log_q - log_m), (log_p, p, log_p - log_m)]

    def summands(tile: Tile) -> dict[str, Array]:
        return {
            name: x * log_ratio for name, (_, x, log_ratio) in zip("qp", sides(tile), strict=True)
        }

    sums = row.sum(summands)
    loss = at_least((1.0 - beta) * sums["q"] + beta * sums["p"], 0.0)
    return loss, _JSSaved(
        sides,
        [sums["q"], sums["p"]],
        [(1.0 - beta) * inverse_temperature, beta * inverse_temperature],
    )


def _js_rule(tile: Tile, cotangent: Array, saved: _JSSaved) -> dict[str, Array]:
    sides = saved.sides(tile)
    student, teacher = (
        x * (log_ratio - divergence) * (cotangent * share)
        for (_, x, log_ratio), divergence, share in zip(
            sides, saved.divergences, saved.shares, strict=True
        )
    )
    log_q, log_p = (jnp.where(x == 0, 0.0, log_x) for log_x, x, _ in sides)
    return _with_temperature(student, log_q, teacher, log_p)


_BETA = Domain(
    "between 0 and 1, both excluded",
    POSITIVE.low,
    1 - 2.0**-24,
    hint="For the limits, use softmax_kl_divergence.",
)
_JS = Formula(
    _js_forward, _js_rule, Term.ROW, _STUDENT_AND_TEACHER | {"beta": Operand(Role.SCALAR, _BETA)}
)
