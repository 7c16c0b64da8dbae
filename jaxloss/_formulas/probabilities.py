"""Losses on probabilities, with the floors of the operators they reproduce.

A floor flattens the value but not the slope: that is why these need a rule at all.
"""

import jax.numpy as jnp
from jax import Array

from jaxloss._formulas.domains import (
    binary_labels,
    is_class_index,
    is_class_mass,
    is_probability,
    is_rounded_probability,
    within,
)
from jaxloss._formulas.numerics import at_least, poison
from jaxloss._formulas.row import Row, Slopes, Tile, unmasked

PADDLE_LOG_FLOOR = -100.0
PADDLE_VARIANCE_FLOOR = 1e-12
CAFFE2_PROBABILITY_FLOOR = 1e-20


def binary(predictions: Array, labels: Array) -> tuple[Array, Array]:
    p = within(is_probability, predictions)
    y = binary_labels(labels, p)
    # The inner selects keep an infinite derivative of log out of mixed second derivatives.
    log_p = jnp.where(p == 0, -jnp.inf, jnp.log(jnp.where(p == 0, 1.0, p)))
    log_q = jnp.where(p == 1, -jnp.inf, jnp.log1p(-jnp.where(p == 1, 0.0, p)))
    value = (y - 1) * at_least(log_q, PADDLE_LOG_FLOOR) - y * at_least(log_p, PADDLE_LOG_FLOOR)
    return value, _over_floored(p - y, p * (1 - p), PADDLE_VARIANCE_FLOOR)


def categorical(predictions: Array, labels: Array) -> tuple[Array, Array]:
    y = within(is_class_mass, labels.astype(predictions.dtype))
    surprise, slope = _surprise(predictions)
    return y * surprise, y * slope


def label(row: Row, indices: Array) -> tuple[Array, Slopes]:
    picked = row.at(indices)
    surprise, slope = _surprise(unmasked(picked, picked["predictions"], 1.0))
    validity = poison(is_class_index(indices, row.size), surprise)

    def slopes(cotangent: Array) -> dict:
        at_label = cotangent * slope

        def predictions(tile: Tile) -> Array:
            return unmasked(tile, jnp.where(tile["column"] == indices, at_label, 0.0) * validity)

        return {"predictions": predictions}

    return surprise * validity, slopes


def kl(predictions: Array, targets: Array) -> tuple[Array, Array]:
    targets = targets.astype(predictions.dtype)
    absent = targets <= 0
    mass = jnp.where(absent, 1.0, targets)
    return _kl(predictions, mass, jnp.log(mass), absent)


def kl_of_log_targets(predictions: Array, targets: Array) -> tuple[Array, Array]:
    mass = jnp.exp(targets.astype(predictions.dtype))
    absent = mass == 0
    return _kl(predictions, mass, jnp.where(absent, 0.0, targets), absent)


def _kl(predictions: Array, mass: Array, log_mass: Array, absent: Array) -> tuple[Array, Array]:
    value = mass * (log_mass - jnp.where(absent, 0.0, predictions))
    return jnp.where(absent, 0.0, value), jnp.where(absent, 0.0, -mass)


def _surprise(probs: Array) -> tuple[Array, Array]:
    p = within(is_rounded_probability, probs)
    floor = CAFFE2_PROBABILITY_FLOOR
    return -jnp.log(at_least(p, floor)), _over_floored(-1.0, p, floor)


def _over_floored(numerator: Array | float, divisor: Array, floor: float) -> Array:
    """`numerator / max(divisor, floor)`; differentiating that squares the floor to 0."""
    floored = divisor < floor
    return jnp.where(floored, numerator * (1 / floor), numerator / jnp.where(floored, 1.0, divisor))
