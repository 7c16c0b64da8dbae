"""The last layer's loss in plain `jax.numpy`: the size of a chunk, and one chunk."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss import _positives
from jaxloss._autodiff import differentiated_as, sum_to
from jaxloss._formulas import sigmoid
from jaxloss._formulas.numerics import times
from jaxloss._job import Operands, slope_dtype
from jaxloss._linear import chunks
from jaxloss._xla import fusion, sums

# What one chunk may allocate. A CPU is fastest when that stays in its cache.
_CHUNK_BYTES = 256 * 2**20
_CPU_CHUNK_BYTES = 8 * 2**20
_UNPADDED = 4096  # XLA pads a long contraction to a multiple of this.
_TYPICAL_BATCH = 4096  # Stands in for a symbolic size.


def evaluate(
    dtype: np.dtype, precision: Any, operands: Operands, wanted: frozenset[str]
) -> tuple[Array, Operands]:
    def walk(copies: int, operands: Operands) -> tuple[Array, Operands]:
        return chunks.evaluate(
            partial(_evaluate_chunk, dtype, precision),
            operands,
            wanted,
            dtype=dtype,
            max_classes=_max_classes(dtype, operands, wanted, copies),
            groups=chunks.groups_for(operands),
        )

    return differentiated_as(_counting_copies(walk, 1), partial(walk, 1))(operands)


def _counting_copies(walk: Callable, copies: int) -> Callable:
    """Each `vmap` multiplies what a chunk allocates, so it has the chunks cut again."""
    function = jax.custom_batching.custom_vmap(partial(walk, copies))

    @function.def_vmap
    def _(size: int, mapped: list, operands: Operands) -> tuple:
        axes = {name: 0 if is_mapped else None for name, is_mapped in mapped[0].items()}

        def walk_batch(copies: int, operands: Operands) -> tuple[Array, Operands]:
            return jax.vmap(partial(walk, copies), (axes,))(operands)

        outputs = _counting_copies(walk_batch, copies * _known(size))(operands)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return function


def _max_classes(dtype: np.dtype, operands: Operands, wanted: frozenset[str], copies: int) -> int:
    features, kernel = operands["features"], operands["kernel"]
    budget = _CPU_CHUNK_BYTES if fusion.on_cpu() else _CHUNK_BYTES
    depth, classes = kernel.shape
    logits = copies * _known(features.shape[0]) * (dtype.itemsize + kernel.itemsize)
    # On a GPU a lone chunk copies no columns, unless XLA must widen, scale or pad them.
    is_native = features.dtype == kernel.dtype == slope_dtype(kernel.dtype)
    in_place = is_native and "scale" not in operands and classes % _UNPADDED == 0
    if in_place and logits * classes <= budget and not fusion.on_cpu():
        return classes
    columns = (copies if "kernel" in wanted else 1) * depth * (dtype.itemsize + kernel.itemsize)
    return budget // max(logits + columns, 1)


def _known(size: Any) -> int:
    return _TYPICAL_BATCH if jax.export.is_symbolic_dim(size) else size


def _evaluate_chunk(
    dtype: np.dtype, precision: Any, chunk: chunks.Chunk, wanted: frozenset[str]
) -> tuple[Array, Operands]:
    operands = chunk.operands
    features, kernel = operands["features"], operands["kernel"]
    shared = features.dtype if features.dtype == kernel.dtype else dtype

    def contract(
        subscripts: str, a: Array, b: Array, as_dtype: np.dtype, result: np.dtype = dtype
    ) -> Array:
        def multiply(as_dtype: np.dtype, into: np.dtype, *factors: Array) -> Array:
            a, b = (factor.astype(as_dtype) for factor in factors)
            product = jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=into)
            return product.astype(result)

        widened = partial(multiply, dtype, dtype)
        if as_dtype == dtype:
            return widened(a, b)
        # XLA's CPU backend lacks some half-precision products.
        native = partial(multiply, as_dtype, result)
        return lax.platform_dependent(a, b, cpu=widened, default=native)

    products = contract("bd,dgc->bgc", features, kernel, shared)
    scale, poison = operands.get("scale", 1.0), operands.get("poison", jnp.ones((1, 1), dtype))
    weights = (operands["weights"][:, None] * poison)[..., None]

    def inputs(products: Array, indices: Array) -> Operands:
        logits = scale * products + (operands["bias"][None] if "bias" in operands else 0.0)
        labels = _positives.marks(indices[:, None], chunk.columns[None])
        return {"logits": logits, "labels": labels}

    def formula(inputs: Operands) -> tuple[Array, Array]:
        return sigmoid.plain(inputs["logits"], inputs["labels"], inputs.get("pos_weight"))

    plain = inputs(products, operands["positives"])
    afresh = inputs(fusion.disguised(products), fusion.disguised(operands["positives"]))
    by_class = {"pos_weight": operands["pos_weight"][None]} if "pos_weight" in operands else {}
    terms = sums.over((-2, -1), lambda part: formula(part)[0], plain | by_class)
    terms = (terms[:, 0] * poison)[:, 0]
    slopes = weights * formula(afresh | by_class)[1]

    def kernel_slope() -> Array:
        # Rounded once: by the matmul, or after the scale is applied.
        result = dtype if "scale" in operands else slope_dtype(shared)
        slope = contract("bd,bgc->dgc", features, slopes, slope_dtype(shared), result)
        return scale * slope if "scale" in operands else slope

    def pos_weight_slope() -> Array:
        unweighted = formula(plain)[0]
        at_positives = jnp.where(plain["labels"], times(weights, unweighted), 0.0)
        return (at_positives * poison[..., None]).sum(0)

    found = {
        "features": lambda: contract("bgc,dgc->bd", slopes, kernel, slope_dtype(shared)),
        "kernel": kernel_slope,
        "bias": lambda: slopes.sum(0),
        "pos_weight": pos_weight_slope,
        "weights": lambda: sum_to(terms, operands["weights"]),
    }
    return times(operands["weights"], terms).sum(), {name: found[name]() for name in wanted}
