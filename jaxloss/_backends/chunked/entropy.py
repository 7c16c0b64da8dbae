"""The entropy's sums, from a sweep whose shift is the label's logit and not the peak.

About any other point than the peak, a small entropy is the difference of two large numbers.
So each part of a row sums about its own `"peak"`, and moves to the higher one when two parts
merge. Beside `"rest"`, the sum of the exponentials E, a part has

    "below"   the sum of E over the logits z that are below its peak
    "drop"    the sum of E * (peak - z)

No term is negative, so nothing cancels.
"""

import jax.numpy as jnp
from jax import Array

from jaxloss._core.job import Operands
from jaxloss._core.numerics import lowest, times

# The sums that the formula asks for, and those that a sweep takes in their place.
ASKED, SWEPT = ("tail", "peaks", "drop"), ("below", "drop")


def summands(logits: Array, exponentials: Array, peak: Array) -> Operands:
    drop = jnp.maximum(peak, lowest(peak.dtype)) - logits
    return {
        "below": jnp.where(drop > 0, exponentials, 0.0),
        "drop": exponentials * jnp.minimum(drop, -lowest(peak.dtype)),
    }


def about(peak: Array, part: Operands) -> Operands:
    """A part's sums about a `peak` that is no lower than its own."""
    is_lower = part["peak"] < peak
    rise = jnp.where(is_lower, peak - part["peak"], 0.0)
    return {
        "below": jnp.where(is_lower, part["rest"], part["below"]),
        "drop": part["drop"] + times(part["rest"], rise),
    }


def with_label(row: Operands, label_logit: Array, shift: Array) -> Operands:
    """The `ASKED` sums of a whole row, whose sums so far leave out the label."""
    highest = -lowest(shift.dtype)
    label_logit, peak = (jnp.clip(x, -highest, highest) for x in (label_logit, row["peak"]))
    own, top = jnp.exp(label_logit - shift), jnp.exp(peak - shift)
    behind = jnp.minimum(peak - label_logit, highest)
    at_label = {"tail": row["rest"], "drop": row["drop"] - behind * row["rest"]}
    elsewhere = {"tail": row["below"] + own, "drop": row["drop"] + behind * own}
    # The sweep rounds the label's logit differently, and a near tie cancels nothing.
    is_label = behind < 0.5
    found = {k: jnp.where(is_label, at_label[k] / own, elsewhere[k] / top) for k in at_label}
    ties = jnp.round((row["rest"] - row["below"]) / top)
    return found | {"peaks": jnp.where(is_label, 1.0, ties)}
