"""For deep features: one matmul stores its epilogue in bfloat16, and two more read that."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from jaxloss._backends.chunked.epilogue import Epilogue, StoringMatmuls
from jaxloss._backends.mosaic_gpu.launch import Refs, launch
from jaxloss._backends.mosaic_gpu.tensor_cores import epilogue as in_registers
from jaxloss._backends.mosaic_gpu.tensor_cores import matmul
from jaxloss._backends.mosaic_gpu.tensor_cores.matmul import COLUMNS, ROWS, Matmul
from jaxloss._backends.mosaic_gpu.tensor_cores.tiles import TILE, as_matrix
from jaxloss._core.backend import Target
from jaxloss._core.job import Operands
from jaxloss._core.numerics import ceil_div, padded, round_up

_SPLIT_COST = 8  # What one more partial tile costs, in steps of the contraction.


@dataclasses.dataclass(unsafe_hash=True)
class Wide(StoringMatmuls):
    target: Target
    clusters: int
    # Whether the matrix is `kernel.T`. That costs a copy, but `columns` needs it.
    is_turned: bool
    depth_unit: int = ROWS
    skips_examples: bool = True

    def unit(self, depth: int) -> int:
        return COLUMNS if depth % COLUMNS == 0 else 2 * COLUMNS

    def stored_bytes(self, has_gradient: bool) -> float:
        return 2.1 if has_gradient else 0.1  # With the parts of the sums.

    def matrix(self, kernel: Array, depth: int, width: int) -> Array:
        if self.is_turned:
            return as_matrix(kernel, depth, self.target)
        return padded(kernel, depth, round_up(kernel.shape[1], TILE))

    def types(self, epilogue: Epilogue, inputs: Operands, wanted: set[str]) -> dict[str, Any]:
        examples, width = len(inputs["features"]), epilogue.width
        return epilogue.sum_types(width // COLUMNS, examples) | (
            {"saved": ShapeDtypeStruct((examples, width), jnp.bfloat16)} if wanted else {}
        )

    def sweep(self, epilogue: Epilogue, inputs: Operands, outputs: dict[str, Any]) -> Operands:
        if not self.target.hardware:  # An export's blanks are zeros, at 1.6× the memory.
            return self._sweep(epilogue, inputs, outputs)
        # Given arrays in place of types, all sweeps of all blocks share one compilation.
        shared = jax.jit(Wide._sweep, static_argnums=(0, 1))
        return shared(self, epilogue, inputs, self.to_overwrite(outputs))

    def _sweep(self, epilogue: Epilogue, inputs: Operands, outputs: dict[str, Any]) -> Operands:
        product = Matmul((("features", "matrix"),), False, not self.is_turned, True, self.clusters)
        names, starts = epilogue.sum_names(), range(0, COLUMNS, TILE)
        # One warpgroup's slow branch would hold up the whole cluster, so one label is compared.
        lists_labels = not epilogue.job.by_row
        # Registers hold the vectors of two tiles, or all loads if there are no vectors.
        ahead = 1 if set(epilogue.per_class) - set(in_registers.RARE) else len(starts)

        def logits(index: Array, refs: Refs, outputs: Refs, scratch: Refs) -> None:
            def begin(row: Array, column: Array, _: Array) -> Callable[[Array], None]:
                prepare = partial(
                    in_registers.prepare,
                    epilogue,
                    refs,
                    row,
                    names=names,
                    lists_labels=lists_labels,
                )
                prepared = [prepare(column + start) for start in starts[:ahead]]

                def finish(products: Array) -> None:
                    sums, rows = in_registers.no_sums(names), pl.ds(row, TILE)
                    for turn, start in enumerate(starts):
                        prepared.extend(prepare(column + s) for s in starts[turn + ahead :][:1])
                        stored, found = prepared[turn](products[:, start : start + TILE])
                        sums = in_registers.merged(sums, found)
                        if "saved" in outputs:
                            to = outputs["saved"].at[rows, pl.ds(column + start, TILE)]
                            matmul.send(scratch, turn, stored, to)
                    for name in names:
                        outputs[name][lax.div(column, COLUMNS), rows] = sums[name]

                return finish

            sizes = refs["live"][0], epilogue.width, inputs["features"].shape[1]
            product.run(index, refs, scratch, sizes, begin)

        inputs = in_registers.with_table(epilogue, inputs, lists_labels)
        return launch(logits, inputs, outputs, **product.launch_options(jnp.bfloat16))

    def times_matrix(self, stored: Array, inputs: Operands) -> Array:
        return self._times_matrix({"stored": stored} | {k: inputs[k] for k in ("matrix", "live")})

    @partial(jax.jit, static_argnums=0)
    def _times_matrix(self, factors: Operands) -> Array:
        """It has few tiles and a long contraction, which is split to keep all clusters busy."""
        (examples, width), depth = factors["stored"].shape, factors["matrix"].shape[self.is_turned]
        unit = self.unit(depth)

        def tiles(count: Any) -> Any:
            return ceil_div(count, unit) * (unit * depth // (2 * ROWS * COLUMNS))

        most = 1 + min(self.clusters, 4 * self.clusters // tiles(examples))
        choices = jnp.arange(1, most + 1, dtype=jnp.int32)
        waves = ceil_div(tiles(factors["live"]) * choices, self.clusters)
        splits = choices[jnp.argmin(waves * (ceil_div(width // TILE, choices) + _SPLIT_COST))]
        multiply = partial(
            _multiply, factors=factors | {"splits": splits[None]}, result=jnp.float32
        )
        total = partial(jnp.sum, axis=0, where=(choices <= splits)[:, None, None])
        if depth % COLUMNS == 0:
            product = Matmul((("stored", "matrix"),), False, self.is_turned, True, self.clusters)
            return total(multiply(product, (most, examples, depth), lambda n: (n, depth, width)))
        product = Matmul((("matrix", "stored"),), self.is_turned, False, False, self.clusters)
        return total(multiply(product, (most, depth, examples), lambda n: (depth, n, width))).T

    def over_examples(self, left: Array, stored: Array, inputs: Operands, result: Any) -> Array:
        depth, width = round_up(left.shape[1], ROWS), stored.shape[1]
        product = Matmul((("left", "stored"),), True, True, depth % COLUMNS == 0, self.clusters)
        factors = {"left": padded(left, len(left), depth), "stored": stored, "live": inputs["live"]}

        def sizes(live: Array) -> tuple[Any, Any, Any]:
            has_work = live > 0 if isinstance(result, Array) else True
            return jnp.where(has_work, depth, 0), width, live

        return _multiply(product, (1, depth, width), sizes, factors, result)[0, : left.shape[1]]


def _multiply(
    product: Matmul, shape: tuple[int, int, int], sizes: Callable, factors: Operands, result: Any
) -> Array:
    """`result` is a dtype, or an array to add to. `sizes` gets the number of live examples."""
    adds, (splits, height, width) = isinstance(result, Array), shape
    output = result if adds else ShapeDtypeStruct((splits * height, width), result)
    piece = matmul.piece_width(output.dtype)

    def gradient(index: Array, refs: Refs, outputs: Refs, scratch: Refs) -> None:
        def begin(row: Array, column: Array, split: Array) -> Callable[[Array], None]:
            def finish(products: Array) -> None:
                for turn, start in enumerate(range(0, COLUMNS, piece)):
                    to = outputs["result"].at[
                        pl.ds(split * height + row, TILE), pl.ds(column + start, piece)
                    ]
                    matmul.send(scratch, turn, products[:, start : start + piece], to, adds)

            return finish

        parts = refs["splits"][0] if "splits" in refs else 1
        product.run(index, refs, scratch, sizes(refs["live"][0]), begin, parts)

    options = product.launch_options(output.dtype)
    return launch(gradient, factors, {"result": output}, **options)["result"].reshape(shape)
