"""From the slopes of a block's loss to the gradient of its logits, as an engine takes it.

With c for the slope of the cap, `_core/softmax.py` derives

    dz = (E (alpha + beta (drop - mean drop)) - gamma w + scatter(listed, their slopes)) c

The sweep has stored E c, in half precision. Each term then costs as little as it can:

    alpha    is one factor for each example, and touches only the matmuls' small sides.
    scatter  replaces a few stored values, with exact ones: a listed class may nearly cancel.
    gamma    is a matrix of rank 1, which `smoothing.py` takes off the layer's gradients.
    beta     takes one pass over the block, which reads `drop` from log E. Its rounding would
             swamp the peak's small gradient, so the peak is replaced as a listed class is.

Under a cap, beta needs E without c, and gamma needs c where E has underflowed. The sweep then
stores the two apart, and the pass applies gamma too.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.head.forward import Forward, Listed, at
from jaxloss._backends.head.layer import BlockedLayer
from jaxloss._backends.head.types import Factored, Vectors
from jaxloss._core import mesh
from jaxloss._core.numerics import times
from jaxloss._core.softmax import LogitGrad, Slopes, Softmax, at_listed


def logits_gradient(
    layer: BlockedLayer,
    forward: Forward,
    listed: Listed,
    softmax: Softmax,
    slopes: Slopes,
    vectors: Vectors,
    class_weights: Array,
    keep: Array,
) -> tuple[Factored, Array | None]:
    """dz, and any gamma that it leaves out. `class_weights` is 0 in the masked classes."""
    columns, logits, stored = listed.columns, listed.logits, forward.stored
    of_listed = jnp.where(columns >= 0, slopes.log_probs, 0.0)
    dz = LogitGrad.of(softmax, slopes, of_listed.sum(1, keepdims=True))
    dz = jax.tree.map(lambda coefficient: jnp.where(keep, coefficient, 0.0), dz)
    if dz.beta is not None:
        peak = forward.sums.peak
        columns, logits = jnp.hstack([columns, forward.sums.prediction]), jnp.hstack([logits, peak])
        of_listed = jnp.hstack([of_listed, jnp.zeros_like(peak)])
        softmax = softmax._replace(listed=jnp.hstack([softmax.listed, peak - forward.shift]))

    # A class may be listed twice. Its first slot then stands for all.
    is_same = columns[:, :, None] == columns[:, None, :]
    own, others = (jnp.where(m, of_listed[:, None], 0.0).sum(2) for m in (is_same, ~is_same))
    is_first = lax.argmax(is_same, 2, jnp.int32) == jnp.indices(columns.shape, jnp.int32)[1]
    is_used = keep & is_first & (columns >= 0)
    local = columns - mesh.first_index(layer.classes, listed.shards)
    local = jnp.where(is_used & (local >= 0) & (local < layer.classes), local, -1)
    entries = at_listed(softmax, slopes._replace(log_probs=own), others)

    gamma, is_apart = dz.gamma, stored is not None and stored.cap_slopes is not None
    if is_apart and gamma is not None:
        entries, gamma = entries - times(gamma, at(class_weights, local)), None
    entries = jnp.where(is_used, entries * vectors.cap_slope(logits + listed.margin), 0.0)
    if dz.beta is not None or is_apart:
        found = Factored(keep.astype(entries.dtype), local, entries, applied=dz)
        return found._replace(class_weights=class_weights if is_apart else None), gamma
    # The entries are stored relative to the factor, which therefore must not vanish.
    floor = jnp.abs(entries).max(1, keepdims=True) * 2.0**-20 / softmax.total
    factor = jnp.where(jnp.abs(dz.alpha) < floor, floor, dz.alpha)
    return Factored(factor, local, jnp.where(factor == 0, 0.0, entries / factor)), gamma
