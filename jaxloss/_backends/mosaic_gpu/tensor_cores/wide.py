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
    depth_unit: int = ROWS
    skips_examples: bool = True

    def unit(self, depth: int) -> int:
        return COLUMNS if depth % COLUMNS == 0 else 2 * COLUMNS

    def stored_bytes(self, has_gradient: bool) -> float:
        return 2.1 if has_gradient else 0.1  # With the parts of the sums.

    def matrix(self, kernel: Array, depth: int, width: int) -> Array:
        return as_matrix(kernel, depth, self.target)

    def types(self, epilogue: Epilogue, inputs: Operands, wanted: set[str]) -> dict[str, Any]:
        examples, width = len(inputs["features"]), epilogue.width
        found = dict.fromkeys(
            epilogue.sum_names(), ShapeDtypeStruct((width // COLUMNS, examples), jnp.float32)
        )
        return found | (
            {"saved": ShapeDtypeStruct((examples, width), jnp.bfloat16)} if wanted else {}
        )

    def sweep(self, epilogue: Epilogue, inputs: Operands, outputs: dict[str, Any]) -> Operands:
        types = tuple((k, v) for k, v in outputs.items() if not isinstance(v, Array))
        return self._sweep(epilogue, types, inputs, {} if types else outputs)

    @partial(jax.jit, static_argnums=(0, 1, 2))  # The first block and the later ones share a trace.
    def _sweep(
        self, epilogue: Epilogue, types: tuple, inputs: Operands, arrays: Operands
    ) -> Operands:
        product = Matmul("features", "matrix", False, False, True, self.clusters)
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

            sizes = refs["live"][0], epilogue.width, inputs["matrix"].shape[1]
            product.run(index, refs, scratch, sizes, begin)

        inputs = in_registers.with_table(epilogue, inputs, lists_labels)
        return launch(logits, inputs, dict(types) | arrays, **product.launch_options(jnp.bfloat16))

    def times_matrix(self, stored: Array, inputs: Operands) -> Array:
        return self._times_matrix({"stored": stored} | {k: inputs[k] for k in ("matrix", "live")})

    @partial(jax.jit, static_argnums=0)
    def _times_matrix(self, factors: Operands) -> Array:
        """It has few tiles and a long contraction, which is therefore split."""
        (examples, width), depth = factors["stored"].shape, factors["matrix"].shape[1]
        tiles = depth * examples // (2 * ROWS * COLUMNS)

        def steps(splits: int) -> int:
            return ceil_div(tiles * splits, self.clusters) * (
                ceil_div(width // TILE, splits) + _SPLIT_COST
            )

        splits = min(range(1, 2 + min(self.clusters, 4 * self.clusters // tiles)), key=steps)
        if depth % COLUMNS == 0:
            product = Matmul("stored", "matrix", False, True, True, self.clusters, splits)
            shape = splits, examples, depth
            return _multiply(product, factors, shape, jnp.float32, lambda n: (n, depth, width)).sum(
                0
            )
        product = Matmul("matrix", "stored", True, False, False, self.clusters, splits)
        shape = splits, depth, examples
        return _multiply(product, factors, shape, jnp.float32, lambda n: (depth, n, width)).sum(0).T

    def over_examples(self, left: Array, stored: Array, inputs: Operands, result: Any) -> Array:
        depth, width = round_up(left.shape[1], ROWS), stored.shape[1]
        product = Matmul("left", "stored", True, True, depth % COLUMNS == 0, self.clusters)
        factors = {"left": padded(left, len(left), depth), "stored": stored, "live": inputs["live"]}

        def sizes(live: Array) -> tuple[Any, Any, Any]:
            has_work = live > 0 if isinstance(result, Array) else True
            return jnp.where(has_work, depth, 0), width, live

        return _multiply(product, factors, (1, depth, width), result, sizes)[0, : left.shape[1]]


def _multiply(
    product: Matmul, factors: Operands, shape: tuple[int, int, int], result: Any, sizes: Callable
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

        product.run(index, refs, scratch, sizes(refs["live"][0]), begin)

    options = product.launch_options(output.dtype)
    return launch(gradient, factors, {"result": output}, **options)["result"].reshape(shape)
