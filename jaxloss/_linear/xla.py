"""One chunk of the last layer's loss, in plain `jax.numpy`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss import _fusion, _positives
from jaxloss._autodiff import sum_to
from jaxloss._formulas import sigmoid
from jaxloss._formulas.numerics import times
from jaxloss._job import Operands, slope_dtype
from jaxloss._linear import chunks

# What one chunk may allocate. A CPU is fastest when that stays in its cache.
_CHUNK_BYTES = 256 * 2**20
_CPU_CHUNK_BYTES = 8 * 2**20


def evaluate(
    dtype: np.dtype, precision: Any, operands: Operands, wanted: frozenset[str]
) -> tuple[Array, Operands]:
    (examples, depth), itemsize = operands["features"].shape, operands["kernel"].itemsize
    if jax.export.is_symbolic_dim(examples):
        examples = 4096
    bytes_a_class = examples * (dtype.itemsize + itemsize) + depth * (dtype.itemsize + itemsize)
    budget = _CPU_CHUNK_BYTES if _fusion.on_cpu() else _CHUNK_BYTES
    return chunks.evaluate(
        partial(_evaluate_chunk, dtype, precision),
        operands,
        wanted,
        dtype=dtype,
        max_classes=budget // max(bytes_a_class, 1),
        groups=chunks.groups_for(operands),
    )


def _evaluate_chunk(
    dtype: np.dtype, precision: Any, chunk: chunks.Chunk, wanted: frozenset[str]
) -> tuple[Array, Operands]:
    operands = chunk.operands
    features, kernel = operands["features"], operands["kernel"]
    shared = features.dtype if features.dtype == kernel.dtype else dtype

    def contract(subscripts: str, a: Array, b: Array, as_dtype: np.dtype) -> Array:
        def multiply(as_dtype: np.dtype, *factors: Array) -> Array:
            a, b = (factor.astype(as_dtype) for factor in factors)
            return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=dtype)

        if as_dtype == dtype:
            return multiply(dtype, a, b)
        # XLA's CPU backend lacks some half-precision products.
        widened, native = partial(multiply, dtype), partial(multiply, as_dtype)
        return lax.platform_dependent(a, b, cpu=widened, default=native)

    products = contract("bd,dgc->bgc", features, kernel, shared)
    scale, weights = operands.get("scale", 1.0), operands["weights"][:, None, None]
    pos_weight = operands["pos_weight"][None] if "pos_weight" in operands else None

    def formula(products: Array, indices: Array, pos_weight: Array | None) -> tuple[Array, ...]:
        logits = scale * products + (operands["bias"][None] if "bias" in operands else 0.0)
        labels = _positives.marks(indices[:, None], chunk.columns[None])
        return *sigmoid.plain(logits, labels, pos_weight), labels

    arguments = products, operands["positives"]
    afresh = _fusion.disguised(products), _fusion.disguised(operands["positives"])
    terms = _fusion.fast_sum(formula(*arguments, pos_weight)[0], (-2, -1)).ravel()
    slopes = weights * formula(*afresh, pos_weight)[1]

    def pos_weight_slope() -> Array:
        unweighted, _, labels = formula(*arguments, None)
        return jnp.where(labels, times(weights, unweighted), 0.0).sum(0)

    found = {
        "features": lambda: contract("bgc,dgc->bd", slopes, kernel, slope_dtype(shared)),
        "kernel": lambda: scale * contract("bd,bgc->dgc", features, slopes, slope_dtype(shared)),
        "bias": lambda: slopes.sum(0),
        "pos_weight": pos_weight_slope,
        "weights": lambda: sum_to(terms, operands["weights"]),
    }
    return times(operands["weights"], terms).sum(), {name: found[name]() for name in wanted}
