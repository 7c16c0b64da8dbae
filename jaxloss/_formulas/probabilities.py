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
from jaxloss._formulas.guards import floored, moving_only_where, quotient
from jaxloss._formulas.numerics import log1p_unit, poison
from jaxloss._formulas.row import Row, Slopes, Tile, unmasked

PADDLE_LOG_FLOOR = -100.0
PADDLE_VARIANCE_FLOOR = 1e-12
CAFFE2_PROBABILITY_FLOOR = 1e-20


def binary(predictions: Array, labels: Array) -> tuple[Array, Array]:
    p = within(is_probability, predictions)
    y = binary_labels(labels, p)
    # One logarithm and a series give both logs. The rarer outcome's probability is exact.
    likely = p > 0.5
    rare = jnp.where(likely, 1 - p, p)
    log_rare = floored(jnp.log(moving_only_where(rare != 0, rare)), PADDLE_LOG_FLOOR)
    # A CPU would write a plain quotient to memory before the series reads it.
    log_common = -log1p_unit(rare * (1 / (1 - rare)))
    log_p, log_q = jnp.where(likely, log_common, log_rare), jnp.where(likely, log_rare, log_common)
    slope = quotient(p - y, floored(p * (1 - p), PADDLE_VARIANCE_FLOOR))
    return (y - 1) * log_q - y * log_p, slope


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
    present = ~(targets <= 0)  # NaN is present, so that it shows.
    mass = moving_only_where(present, targets)
    return _kl(predictions, mass, jnp.log(mass), present)


def kl_of_log_targets(predictions: Array, targets: Array) -> tuple[Array, Array]:
    targets = targets.astype(predictions.dtype)
    present = jnp.exp(targets) != 0
    log_mass = moving_only_where(present, targets)
    return _kl(predictions, jnp.exp(log_mass), log_mass, present)


def _kl(predictions: Array, mass: Array, log_mass: Array, present: Array) -> tuple[Array, Array]:
    value = mass * (log_mass - moving_only_where(present, predictions))
    return jnp.where(present, value, 0.0), jnp.where(present, -mass, 0.0)


def _surprise(probs: Array) -> tuple[Array, Array]:
    p = floored(within(is_rounded_probability, probs), CAFFE2_PROBABILITY_FLOOR)
    return -jnp.log(p), quotient(-jnp.ones_like(p), p)
