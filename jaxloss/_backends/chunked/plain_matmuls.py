"""`Matmuls` as XLA's own, for a formula with one label."""

import dataclasses
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxloss._backends.chunked import entropy
from jaxloss._backends.chunked.epilogue import Epilogue, StoringMatmuls
from jaxloss._core.backend import Target
from jaxloss._core.job import Job, Operands, Wanted
from jaxloss._core.mesh import varying, varying_axes
from jaxloss._core.numerics import ceil_div, padded, round_up

_ROUND, _ROUNDEST = 128, 4096


def contract(job: Job, subscripts: str, a: Array, b: Array, dtype: np.dtype, result: Any) -> Array:
    """A matmul in `dtype`. It sums in the job's, and rounds only if `result` is `dtype`."""
    into = result if result == dtype else job.dtype
    precision = job.matmul_precision or "default"
    return jnp.einsum(
        subscripts,
        a.astype(dtype),
        b.astype(dtype),
        precision=precision,
        preferred_element_type=into,
    )


@dataclasses.dataclass
class PlainMatmuls(StoringMatmuls):
    job: Job
    dtype: np.dtype
    # How many products are built at once.
    products: int
    target: Target
    depth_unit: int = 1
    skips_examples: bool = False

    @property
    def is_accelerated(self) -> bool:
        """An accelerator wants round sizes, and a class's column in one piece.

        For a CPU, the copy of the kernel that this takes costs more than it saves.
        """
        return self.target.platform != "cpu"

    def unit(self, depth: int) -> int:
        return _ROUND if self.is_accelerated else 1

    def class_unit(self, depth: int, classes: int, wanted: Wanted) -> int:
        """XLA splits a long contraction with a small result into a power of two of parts.

        If those are uneven it pads a copy of the block: 1.8× the memory at 8192×128×500000.
        """
        parts = 1 << (classes // (4 * max(depth, 1))).bit_length()
        return min(max(parts, _ROUND), _ROUNDEST) if self.is_accelerated else 1

    def stored_bytes(self, has_gradient: bool) -> float:
        return self.dtype.itemsize

    def matrix(self, kernel: Array, depth: int, width: int) -> Array:
        matrix = padded(kernel, depth, width).astype(self.dtype)
        # Without the barrier, XLA may keep the padded copy in both orientations: 1.3× the memory
        # at 8192×2048×200019.
        return lax.optimization_barrier(matrix.T) if self.is_accelerated else matrix

    def columns(self, matrix: Array, classes: Array) -> Array:
        if self.is_accelerated:
            return super().columns(matrix, classes)
        return jnp.take(matrix, classes, axis=1, mode="clip").T

    def types(self, epilogue: Epilogue, inputs: Operands, wanted: set[str]) -> dict[str, Any]:
        examples = len(inputs["features"])
        pieces = ceil_div(epilogue.width, self._piece(epilogue, examples))
        return epilogue.sum_types(pieces, examples) | (
            {"saved": ShapeDtypeStruct((examples, epilogue.width), self.dtype)} if wanted else {}
        )

    def sweep(self, epilogue: Epilogue, inputs: Operands, outputs: dict[str, Any]) -> Operands:
        size = self._piece(epilogue, len(inputs["features"]))

        def step(width: int, piece: Any, arrays: Operands) -> Operands:
            cut = partial(lax.dynamic_slice_in_dim, start_index=piece * size, slice_size=width)
            tile = {name: inputs[name][:, None] for name in epilogue.names}
            tile |= {name: cut(inputs[name])[None] for name in epilogue.per_class}
            tile |= {"class_mask": tile["class_mask"] != 0} if "class_mask" in tile else {}
            products = contract(
                self.job,
                f"bd,{self._axes}->bc",
                inputs["features"],
                cut(inputs["matrix"], axis=self._axes.index("c")),
                self.dtype,
                self.job.dtype,
            )
            hits = inputs["indices"] - piece * size == jnp.arange(width, dtype=jnp.int32)[None]
            stored, summands = epilogue.apply(products, tile, hits)
            summands = {k: jnp.broadcast_to(v, products.shape) for k, v in summands.items()}
            sums = self._reduced(summands)
            if "prediction" in arrays:
                sums["prediction"] = lax.argmax(summands["peak"], 1, jnp.int32) + piece * size
            if "drop" in arrays:
                peak = sums["peak"][:, None]
                sums |= self._reduced(entropy.summands(summands["peak"], summands["rest"], peak))
            found = {name: arrays[name].at[piece].set(value) for name, value in sums.items()}
            if "saved" in arrays:
                found["saved"] = lax.dynamic_update_slice_in_dim(
                    arrays["saved"], stored.astype(self.dtype), piece * size, 1
                )
            return found

        def every_piece(arrays: Operands) -> Operands:
            count, left_over = divmod(epilogue.width, size)
            arrays = lax.fori_loop(jnp.int32(0), jnp.int32(count), partial(step, size), arrays)
            return step(left_over, jnp.int32(count), arrays) if left_over else arrays

        if isinstance(outputs["peak"], Array):
            return lax.cond(inputs["live"][0] > 0, every_piece, dict, outputs)
        devices = varying_axes(*inputs.values())
        return every_piece({k: varying(v, devices) for k, v in self.to_overwrite(outputs).items()})

    def times_matrix(self, stored: Array, inputs: Operands) -> Array:
        return contract(
            self.job, f"bc,{self._axes}->bd", stored, inputs["matrix"], self.dtype, self.job.dtype
        )

    def over_examples(self, left: Array, stored: Array, inputs: Operands, result: Any) -> Array:
        product = contract(self.job, "bd,bc->dc", left, stored, self.dtype, self.job.dtype)
        return result + product if isinstance(result, Array) else product

    @property
    def _axes(self) -> str:
        return "cd" if self.is_accelerated else "dc"

    def _reduced(self, summands: Operands) -> Operands:
        if not self.is_accelerated:
            return {k: v.max(1) if k == "peak" else v.sum(1) for k, v in summands.items()}

        # A GPU would read the products once for the maximum and again for the sums.
        def merged(a: Operands, b: Operands) -> Operands:
            return {k: jnp.maximum(a[k], b[k]) if k == "peak" else a[k] + b[k] for k in a}

        start = {k: self.job.dtype.type(-np.inf if k == "peak" else 0) for k in summands}
        return lax.reduce(summands, start, merged, (1,))

    def _piece(self, epilogue: Epilogue, examples: int) -> int:
        pieces = ceil_div(epilogue.width * examples, self.products)
        return round_up(ceil_div(epilogue.width, pieces), self.unit(1))
