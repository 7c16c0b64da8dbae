"""The loss and the gradients of one block of examples, from a matmul with an epilogue."""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.chunked import entropy
from jaxloss._backends.chunked.epilogue import Epilogue, Matmuls, cap_slope
from jaxloss._core import mesh
from jaxloss._core.formula import Row, Tile
from jaxloss._core.job import (
    INDICES,
    LOSS,
    Job,
    Operands,
    Wanted,
    layer_parts,
    masked,
    term_cotangent,
    weighed,
)
from jaxloss._core.linear_logits import finish
from jaxloss._core.numerics import lowest

# As a result: how much of each class weight an example takes off its gradient.
SMOOTHING = "uniform part"

# A logit this far above the shift risks overflow, or underflow in its example's factor.
_MAX_EXCESS = 40.0
_AROUND_TERMS = ("where", "valid", "weights", "cotangent")


def evaluate(
    matmuls: Matmuls,
    matrix: Array,
    classes: int,
    job: Job,
    operands: Operands,
    wanted: Wanted,
    sums: Operands,
) -> Operands:
    """A `walk.Block`, whose unmasked examples come first. The features' gradient lacks `scale`."""
    features, width = operands["logits.features"], job.shape(operands)[-1]
    small = {
        k: job.decoded(k, v)
        for k, v in operands.items()
        if not k.endswith((".features", ".kernel", SMOOTHING))
    }
    small = job.with_valid_labels(small, mesh.whole_size(classes, job.class_shards))
    outside = {k: small.pop(k) for k in _AROUND_TERMS if k in small and small[k].shape[1] == 1}
    keep = jnp.broadcast_to(outside.get("where", True), (len(features), 1))
    labels = small.pop("labels" if job.by_row else INDICES)
    indices = jnp.where(keep, labels - mesh.first_index(classes, job.class_shards), -1)

    asked = layer_parts(wanted)
    has_scalar_bias = "bias" in asked and small["logits.bias"].size == 1
    if has_scalar_bias:
        del asked["bias"]
    if "logits.kernel" in sums:
        asked["kernel"] = sums.pop("logits.kernel")[0]
    per_class = tuple(k for k, v in small.items() if v.shape[1] > 1)
    per_example = tuple(k for k, v in small.items() if v.shape[0] > 1) + ("shift",) * job.by_row
    scalars = tuple(k for k, v in small.items() if v.size == 1)
    has_one_factor = not job.by_row and all(
        outside[k].size == 1 for k in outside.keys() & {"weights", "cotangent"}
    )
    epilogue = Epilogue(
        job, classes, width, per_class, per_example, scalars, has_scalar_bias, has_one_factor
    )
    inputs = {name: value.ravel().astype(job.dtype) for name, value in small.items()}
    inputs |= {"features": features, "matrix": matrix, "indices": indices}
    inputs["live"] = keep.sum(dtype=jnp.int32)[None]
    types = matmuls.types(epilogue, inputs, set(asked))

    factor = term_cotangent(outside)
    at_label: Array | float = 0.0
    if job.by_row:
        label_tile = _label_tile(
            job, features, partial(matmuls.columns, matrix), small, labels, classes
        )
        inputs, arrays = _sweep_rows(matmuls, epilogue, inputs, types, label_tile["logits"], keep)
        totals, shift = _totals(epilogue, arrays), inputs["shift"][:, None]
        if "drop" in totals:
            totals |= entropy.with_label(totals, label_tile["logits"], shift)
        row = _SweptRow(label_tile, shift, totals, mesh.whole_size(classes, job.class_shards))
        options = {name: small[name] for name in epilogue.options if name in small}
        terms, saved = job.row_forward(row, options | {"labels": labels})
        found = job.row_results(terms, saved, outside)
        found[SMOOTHING] = masked(factor * (0.0 if saved.share is None else saved.share), outside)
        # The label's entry is stored relative to the others' factor, which must not vanish.
        floor = jnp.abs(saved.at_label) * 2.0**-20 / (1.0 + totals["rest"])
        of_others = jnp.where(jnp.abs(saved.of_others) < floor, floor, saved.of_others)
        at_label = (
            saved.at_label
            / of_others
            * cap_slope(label_tile["logits"], small.get("logits.softcap"))
        )
        is_here = (indices >= 0) & (indices < classes)
        factor, at_label = factor * of_others, jnp.where(is_here & (of_others != 0), at_label, 0.0)
        inputs["at_label"] = at_label.ravel()
    else:
        arrays = matmuls.sweep(epilogue, inputs, types)
        terms = _totals(epilogue, arrays)[LOSS]
        found = {LOSS: weighed(terms, outside)}

    found[LOSS] = found[LOSS].sum(job.sum_axes, keepdims=True)
    if "weights" in wanted:
        unweighted = {name: value for name, value in outside.items() if name != "weights"}
        found["weights"] = mesh.sum_to(
            masked(term_cotangent(unweighted) * terms, outside), operands["weights"]
        )
    if has_scalar_bias:
        of_example = factor * (arrays["stored"].sum(0)[:, None] + at_label)
        found["logits.bias"] = masked(of_example, outside).sum(keepdims=True)
    if asked:
        inputs["factor"] = jnp.where(keep, factor, 0.0).ravel()
        for part, gradient in matmuls.gradients(epilogue, inputs, arrays, asked).items():
            found[f"logits.{part}"] = (
                masked(gradient, outside) if part == "features" else gradient[None]
            )
    return {name: found[name] for name in wanted}


def _label_tile(
    job: Job, features: Array, columns: Callable, small: Operands, labels: Array, classes: int
) -> Tile:
    """The operands at each example's label, with its logit from a gather and a dot product."""
    shards = job.class_shards
    picked = {
        k: mesh.pick(v[:, :classes], labels, -1, shards) if v.shape[1] > 1 else v
        for k, v in small.items()
    }
    local = labels - mesh.first_index(classes, shards)
    own = columns(local[:, 0]).astype(job.dtype)
    product = (features.astype(job.dtype) * own).sum(1, keepdims=True)
    logit = finish(product, **layer_parts(picked))
    logit = lax.psum(jnp.where((local >= 0) & (local < classes), logit, 0.0), shards)
    return {k: v for k, v in picked.items() if job.in_tile(k)} | {"logits": logit, "column": labels}


def _sweep_rows(
    matmuls: Matmuls, epilogue: Epilogue, inputs: Operands, types: dict, own: Array, keep: Array
) -> tuple[Operands, Operands]:
    """Sweeps with the label's logit as the shift, which spares a matmul for the maxima.

    If some label is hopeless, a second sweep starts from the maxima that the first found.
    Otherwise it gets no examples, which costs less than asking the host.
    """
    highest = -lowest(own.dtype)
    if "logits.bias" in inputs:  # The epilogue has no time for inf - inf.
        inputs = inputs | {"logits.bias": jnp.minimum(inputs["logits.bias"], highest)}

    # The highest shift makes a masked example store zeros.
    shift = jnp.where(keep, jnp.clip(own, -highest, highest), highest).ravel()
    arrays = matmuls.sweep(epilogue, inputs | {"shift": shift}, types)
    peak = jnp.where(keep.ravel(), _peak(arrays, epilogue.job.class_shards), -jnp.inf)
    again = (peak - shift > _MAX_EXCESS).any()
    inputs = inputs | {"shift": jnp.where(again, jnp.maximum(shift, peak), shift)}
    return inputs, matmuls.sweep(
        epilogue, inputs | {"live": jnp.where(again, inputs["live"], 0)}, arrays
    )


def _peak(arrays: Operands, shards: mesh.Shards) -> Array:
    return lax.pmax(arrays["peak"].max(0), shards)


def _totals(epilogue: Epilogue, parts: Operands) -> Operands:
    """Each example's sums, from their parts."""
    shards = epilogue.job.class_shards
    if "drop" in parts:
        parts = parts | entropy.about(_peak(parts, shards)[None], parts)
    found = {name: lax.psum(parts[name].sum(0), shards) for name in epilogue.sum_names()}
    if "peak" in found:
        found["peak"] = _peak(parts, shards)
    if "prediction" in found:
        columns = parts["prediction"] + mesh.first_index(epilogue.classes, shards)
        first = jnp.where(parts["peak"] < found["peak"][None], 2**31 - 1, columns).min(0)
        found["prediction"] = lax.pmin(first, shards)
    return {name: total[:, None] for name, total in found.items()}


class _SweptRow(Row):
    """A `Row` whose sums have been taken already."""

    def __init__(self, label_tile: Tile, shift: Array, totals: Operands, size: int):
        self._label_tile, self._totals = label_tile, totals
        self._shift = jnp.where(shift == -lowest(shift.dtype), math.inf, shift)
        self.names, self.size = frozenset(label_tile), size

    def max(self, of: Callable[[Tile], Operands]) -> Operands:
        return {"logits": self._shift}

    def sum(self, of: Callable[[Tile], Operands]) -> Operands:
        return {name: self._totals[name] for name in of(self._label_tile)}

    def at(self, index: Array) -> Tile:
        return self._label_tile

    def argmax(self, peak: Array) -> Array:
        return self._totals["prediction"]
