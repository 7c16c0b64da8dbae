"""The three matmuls of one layer in `fallback.py`, on a block of its examples."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._backends.head import plan, problem
from jaxloss._backends.head.float16 import (
    Scaled,
    balanced,
    common_part,
    common_products,
    in_units,
    scaled,
)
from jaxloss._backends.head.pieces import cut, in_pieces, put
from jaxloss._backends.head.xla_engine import contract
from jaxloss._core.backend import Target
from jaxloss._core.job import Job
from jaxloss._core.operands import MATRICES, Operands, is_quantised
from jaxloss._core.softmax import required


class Product:
    """A quantised kernel is widened a `piece` at a time."""

    def __init__(self, job: Job, name: str, operands: Operands, piece: int, target: Target):
        self._features, (self._kernel,) = (operands[part.of(name)] for part in MATRICES)
        # A CPU lacks some batched products in bfloat16, and plain code must run anywhere.
        is_widened = target.platform in ("cpu", None)
        self._dtype = job.dtype if is_widened else problem.matmul_dtype(job, operands, name)
        self._is_scaled = self._dtype == job.dtype and self._gains_from_float16(job, target)
        stored = problem.stored_dtype(job, operands, problem.has_tensor_float(target), name)
        if self._is_scaled:
            self._dtype = stored
        # That of the logits' gradient, as it wants it.
        self.dtype = job.dtype if self._dtype == jnp.float16 else self._dtype
        # The kernel's gradient needs no copy of the kernel, so it always gains from bfloat16.
        is_narrow = not is_widened and stored == self._features.dtype == jnp.bfloat16
        self._over_examples = stored if is_narrow else self._dtype
        # In TensorFloat-32, distilgpt2's logits would cost its gradients 0.48%.
        self._is_split = not is_widened and stored == jnp.bfloat16 and self._dtype == job.dtype
        self._job, self._platform = job, target.platform
        self._contract = partial(contract, job, dtype=self._dtype)
        sizes = *self._features.shape, *self._kernel.shape
        is_cut = is_quantised(self._kernel) and all(isinstance(size, int) for size in sizes)
        # JAX cannot reverse the loop, and would keep every piece if it could.
        self._piece = piece if is_cut and target.platform and piece < sizes[-1] else None

    def products(self) -> Array:
        def of(kernel: Array) -> Array:
            if self._is_split:
                factors = self._features.astype(self._dtype), kernel.astype(self._dtype)
                return jnp.matmul(*factors, precision="BF16_BF16_F32_X3")
            if not self._is_scaled or self._dtype == self._job.dtype:
                return self._contract("bd,dc->bc", self._features, kernel, result=self._job.dtype)
            kernel, channels = scaled(kernel, 1, common := common_part(kernel))
            features, units = scaled(in_units(self._features, _row(channels)), 1)
            found = contract(self._job, "bd,dc->bc", features, kernel, kernel.dtype, jnp.float32)
            found = in_units(found, units)
            return found if common is None else found + common_products(self._features, common)

        def step(start: Array, size: int, products: Array) -> Array:
            return put(start, products, of(self._kernel_piece(start, size)))

        return self._in_pieces(step, self._kernel.shape[1]) if self._piece else of(self._kernel)

    def features_gradient(self, of_products: Array, dtype: np.dtype) -> Array:
        of_products, units = self._rounded(of_products, 1)

        def step(start: Array, size: int, total: Array) -> Array:
            factors = cut(of_products, start, size), self._kernel_piece(start, size)
            return total + self._contract("bc,dc->bd", *factors, result=total.dtype)

        if self._piece:
            return self._in_pieces(step, len(self._kernel))
        result = dtype if units is None else self._job.dtype
        return in_units(
            self._contract("bc,dc->bd", of_products, self._kernel, result=result), units
        )

    def kernel_gradient(self, of_products: Array, dtype: np.dtype) -> Array:
        is_short = plan.known(len(self._features)) < plan.MIN_WIDENED
        if dtype == self._dtype == jnp.float16 and is_short:
            return self._contract("bd,bc->dc", *balanced(self._features, of_products), result=dtype)
        of_products, units = self._rounded(of_products, 1)
        left, channels = self._rounded(in_units(self._features, units), 0)
        result = dtype if units is None else self._job.dtype
        found = contract(self._job, "bd,bc->dc", left, of_products, self._over_examples, result)
        return in_units(found, _row(channels))

    def _gains_from_float16(self, job: Job, target: Target) -> bool:
        """Two float32 factors would need a `SecondLook`. One must pay for its copies."""
        dtypes = {self._features.dtype, self._kernel.dtype}
        if not problem.has_tensor_float(target):
            return False
        is_mixed = np.dtype(jnp.bfloat16) in dtypes and not is_quantised(self._kernel)
        is_long = plan.known(len(self._features)) >= plan.MIN_CONVERTED
        return dtypes == {np.dtype(jnp.float16)} or (is_mixed and is_long)

    def _rounded(self, array: Array, axis: int) -> Scaled:
        return scaled(array, axis) if self._dtype == jnp.float16 else Scaled(array)

    def _kernel_piece(self, start: Array, size: int) -> Array:
        # A CPU would widen all of a float8 kernel to cut it: 40× the memory at 512×4096×131072.
        if self._platform != "cpu" or not self._kernel.dtype.name.startswith("float8"):
            return cut(self._kernel, start, size)
        kernel, start = jax.lax.optimization_barrier((self._kernel, start))
        return cut(kernel.view(jnp.uint8), start, size).view(kernel.dtype)

    def _in_pieces(self, step: Callable[[Array, int, Array], Array], width: int) -> Array:
        zeros = jnp.zeros_like(self._features, self._job.dtype, (len(self._features), width))
        return in_pieces(self._kernel.shape[1], required(self._piece), step, zeros)


def _row(column: Array | None) -> Array | None:
    return None if column is None else column.T
