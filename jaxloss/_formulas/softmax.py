"""Softmax losses. Each returns an example's term and the slopes of its operands.

The softmax denominator is kept as `1 + excess`, with the peak's 1 left out of the
sum. A confident, correct example thus keeps its small loss and gradient.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxloss._formulas.domains import is_class_index, is_class_mass, within
from jaxloss._formulas.numerics import at_least, log1p, poison, times
from jaxloss._formulas.row import Row, Slopes, Tile, lowest, unmasked


def _centre(row: Row, *names: str) -> tuple[dict[str, Array], Callable[..., Array]]:
    """Each operand's maximum, and a function giving a tile's logits less that maximum."""

    def logits(tile: Tile, name: str) -> Array:
        return unmasked(tile, tile[name], -jnp.inf)

    peaks = row.max(lambda tile: {name: logits(tile, name) for name in names})
    centre = {name: _centring(peak, row.shuns_selects) for name, peak in peaks.items()}

    def centred(tile: Tile, name: str = "predictions") -> Array:
        return centre[name](logits(tile, name))

    return peaks, centred


def _centring(peak: Array, shuns_selects: bool) -> Callable[[Array], Array]:
    """`x - peak`, with `inf - inf` as 0."""
    if not shuns_selects:
        return lambda x: jnp.where(x == jnp.inf, 0.0, x - peak)
    # Under a peak of +inf, a second step down sends the finite logits to -inf.
    finite, is_infinite = jnp.minimum(peak, -lowest(peak.dtype)), peak == jnp.inf
    further, ceiling = jnp.where(is_infinite, finite, 0.0), 1.0 - is_infinite.astype(peak.dtype)
    return lambda x: jnp.minimum((x - finite) - further, ceiling)


def _class_weighted(tile: Tile, mass: Array) -> Array:
    if "class_weights" in tile:
        mass = mass * unmasked(tile, tile["class_weights"])
    return unmasked(tile, mass)


def _share_of_each_class(row: Row, smoothing: Array) -> Array:
    """Smoothing spreads over the unmasked classes, as if the others were sliced away."""
    if "class_mask" not in row.names:
        return smoothing * (1 / max(row.size, 1))
    kept = row.sum(lambda tile: {"kept": tile["class_mask"].astype(smoothing.dtype)})["kept"]
    return smoothing / at_least(kept, 1.0)


def dense_labels(row: Row, smoothing: Array | None = None) -> tuple[Array, Slopes]:
    _, centred = _centre(row, "predictions")
    share = None if smoothing is None else _share_of_each_class(row, smoothing)

    def label_mass(tile: Tile) -> Array:
        y = unmasked(tile, tile["labels"].astype(tile["predictions"].dtype))
        y = within(is_class_mass, y)
        if smoothing is not None and share is not None:
            y = y * (1.0 - smoothing) + share
        return _class_weighted(tile, y)

    def summands(tile: Tile) -> dict[str, Array]:
        x, y = centred(tile), label_mass(tile)
        peak = (x == 0).astype(x.dtype)
        return {"rest": jnp.exp(x) - peak, "peaks": peak, "mass": y, "gap": times(y, -x)}

    sums = row.sum(summands)
    excess = at_least(sums["rest"] + (sums["peaks"] - 1.0), 0.0)

    def slopes(cotangent: Array) -> dict:
        factor = cotangent / (1.0 + excess)

        def predictions(tile: Tile) -> Array:
            y = label_mass(tile)
            surplus = (sums["mass"] * jnp.exp(centred(tile)) - y) - y * excess
            return unmasked(tile, surplus * factor)

        return {"predictions": predictions}

    return sums["gap"] + sums["mass"] * log1p(excess), slopes


def integer_labels(
    row: Row, indices: Array, smoothing: Array | None = None, z_loss: Array | None = None
) -> tuple[Array, Slopes]:
    peaks, centred = _centre(row, "predictions")
    share = None if smoothing is None else _share_of_each_class(row, smoothing)

    def spread(tile: Tile) -> Array:
        return _class_weighted(tile, jnp.ones_like(tile["predictions"]))

    def others(tile: Tile) -> Array:
        return row.replace(tile, jnp.exp(centred(tile)), indices, 0.0)

    def summands(tile: Tile) -> dict[str, Array]:
        x = centred(tile)
        sums = {"rest": others(tile)}
        if share is not None and "class_weights" in tile:
            sums.update(mass=spread(tile), gap=times(spread(tile), -x))
        elif share is not None:
            sums.update(gap=unmasked(tile, -x))
        return sums

    sums = row.sum(summands)
    own_logit = row.value_at(indices, centred)
    own = jnp.exp(own_logit)
    excess = at_least(sums["rest"] + (own - 1.0), 0.0)
    log_total = log1p(excess)

    hard = row.value_at(indices, spread) if row.names - {"predictions"} else jnp.ones_like(own)
    if smoothing is not None:
        hard *= 1.0 - smoothing
    value = times(hard, log_total - own_logit)
    pull = jnp.zeros_like(own)  # What multiplies the softmax in the slope, besides `hard`.
    if smoothing is not None and share is not None:
        pull = share * sums["mass"] if "mass" in sums else smoothing
        value += times(share, sums["gap"]) + pull * log_total
    if z_loss is not None:
        log_normalizer = peaks["predictions"] + log_total
        value += times(z_loss, log_normalizer * log_normalizer)
        pull += 2.0 * times(z_loss, log_normalizer)
    validity = poison(is_class_index(indices, row.size), value)

    def slopes(cotangent: Array) -> dict:
        cotangent = cotangent * validity
        factor = cotangent / (1.0 + excess)
        elsewhere = factor * (hard + pull)
        # 1 - softmax, without the subtraction. A row of -inf has no mass to lose but the 1.
        missing = jnp.where(own == 0, 1.0 + excess, sums["rest"])
        at_label = factor * (pull * own - hard * missing)

        def predictions(tile: Tile) -> Array:
            exponentials = others(tile) if row.keeps_terms else jnp.exp(centred(tile))
            slope = row.replace(tile, elsewhere * exponentials, indices, at_label)
            if share is not None:
                slope -= cotangent * share * spread(tile)
            return unmasked(tile, slope)

        return {"predictions": predictions}

    return value * validity, slopes


def kl(row: Row, temperature: Array | None = None) -> tuple[Array, Slopes]:
    _, centred = _centre(row, "predictions", "targets")
    coldness = 1.0 if temperature is None else 1.0 / temperature

    def cooled(tile: Tile, name: str) -> Array:
        return centred(tile, name) * coldness

    def unnormalised(tile: Tile) -> tuple[Array, Array, Array]:
        """Both distributions and the log of their ratio, which is 0 where p is."""
        log_q, log_p = cooled(tile, "predictions"), cooled(tile, "targets")
        p = jnp.exp(log_p)
        return jnp.exp(log_q), p, jnp.where(p == 0, 0.0, log_p - log_q)

    def summands(tile: Tile) -> dict[str, Array]:
        q, p, log_ratio = unnormalised(tile)
        return {"q": q, "p": p, "surplus": q - p, "gap": p * log_ratio}

    sums = row.sum(summands)
    q_total, p_total = at_least(sums["q"], 1.0), at_least(sums["p"], 1.0)
    gap, ratio, surplus = sums["gap"] / p_total, q_total / p_total, sums["surplus"] / p_total
    # Totals that nearly agree are compared through the sum of the differences.
    near = jnp.abs(surplus) < 0.25
    value = gap + jnp.where(near, log1p(jnp.where(near, surplus, 0.0)), jnp.log(ratio))

    def slopes(cotangent: Array) -> dict:
        q_factor, p_factor = cotangent * coldness / q_total, cotangent * coldness / p_total
        whole, part = near.astype(ratio.dtype), jnp.where(near, surplus, ratio)

        def predictions(tile: Tile) -> Array:
            q, p, _ = unnormalised(tile)
            return unmasked(tile, ((q - whole * p) - part * p) * q_factor)

        def targets(tile: Tile) -> Array:
            _, p, log_ratio = unnormalised(tile)
            # An infinite divergence stays infinite under any small change of the target.
            deviation = jnp.where(gap == jnp.inf, 0.0, log_ratio - gap)
            return unmasked(tile, p * deviation * p_factor)

        def through_temperature(tile: Tile) -> Array:
            def moment(slope: Array, name: str) -> Array:
                x = cooled(tile, name)
                return slope * jnp.where(x == -jnp.inf, 0.0, x)

            return -moment(predictions(tile), "predictions") - moment(targets(tile), "targets")

        return {"predictions": predictions, "targets": targets, "temperature": through_temperature}

    return at_least(value, 0.0), slopes
