"""For tensor cores without `wgmma`: XLA's matmuls, and one kernel's pass over their products."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.head.plan import TILE, WIDE_TILE
from jaxloss._backends.head.types import Block, Epilogue, Gradients, Swept
from jaxloss._backends.head.xla_engine import Finish, XlaEngine
from jaxloss._backends.mosaic_gpu.launch import launch
from jaxloss._backends.mosaic_gpu.tensor_cores import in_place
from jaxloss._backends.mosaic_gpu.tensor_cores.epilogue import Inputs
from jaxloss._backends.mosaic_gpu.tensor_cores.strips import Strips
from jaxloss._backends.mosaic_gpu.tensor_cores.tiles import IN_EIGHTS


class Cublas(XlaEngine):
    def swept_types(self, epilogue: Epilogue, block: Block, asked: Gradients) -> Swept:
        return Strips(epilogue, block, self.dtype).types(asked, self.plan.width)

    def finisher(self, epilogue: Epilogue, block: Block) -> Finish:
        block = block._replace(features=block.features[:0], matrix=None)
        inputs = Strips(epilogue, block, self.dtype).inputs(self.plan.width)
        return partial(_finished, epilogue, self.dtype, block, inputs)

    def overwritten(
        self, of: Callable[..., Array], blocks: Any, of_rows: Any, of_classes: Any, live: Array
    ) -> Array:
        """The live examples need not come first here."""
        every = jnp.full_like(live, len(jax.tree.leaves(blocks)[0]))
        return in_place.overwritten(of, blocks, of_rows, of_classes, every)


@partial(jax.jit, static_argnums=(0, 1))
def _finished(
    epilogue: Epilogue,
    dtype: np.dtype,
    block: Block,
    inputs: Inputs,
    start: Array,
    products: Array,
    swept: Swept,
) -> Swept:
    strips, across = Strips(epilogue, block, dtype, IN_EIGHTS), products.shape[1] // WIDE_TILE

    def store(_: int, values: Array, to: Any) -> None:
        to[...] = values

    def after_cublas(index: Array, refs: Any, outputs: Swept, _: None) -> None:
        inputs, start, products = refs
        row, column = lax.div(index, across) * TILE, lax.rem(index, across) * WIDE_TILE
        window = products.at[pl.ds(row, TILE), pl.ds(column, WIDE_TILE)]
        strip = plgpu.load(window, layout=IN_EIGHTS, optimized=False)
        strips.begin(inputs, outputs, row, start[0] * WIDE_TILE + column, store)(strip)

    # The start counts whole strips, so that the compiler sees that the stores are aligned.
    given = inputs, start[None] // WIDE_TILE, products
    return launch(after_cublas, given, swept, grid=len(products) // TILE * across)
