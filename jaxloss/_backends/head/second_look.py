"""The two matmuls on a float16 gradient of the logits, and a repair of what underflowed in it.

A class that is rare in every row has lost its digits. Its column of the kernel's gradient then
comes out no larger than 2¹³ times the rounding noise, which is how it is found. Such columns are
computed again from float32 logits, a few at a time. Most blocks have none.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.head import plan, storing
from jaxloss._backends.head.float16 import in_units, scaled
from jaxloss._backends.head.forward import columns_of
from jaxloss._backends.head.storing import Storing
from jaxloss._backends.head.types import Block, Epilogue, Factored, Tile
from jaxloss._core import mesh
from jaxloss._core.negatives import Hidden

_FAINT = 2.0**-12  # float16 rounds a small value by up to 2⁻²⁵.
_WITNESSES = 128  # Each channel is a projection of the column, so a few can tell its size.
_multiply = partial(jnp.einsum, preferred_element_type=jnp.float32, precision="default")


@dataclasses.dataclass
class SecondLook:
    engine: Storing
    epilogue: Epilogue
    rounded: Block  # As the sweep took it.
    dz: Factored
    unit: Array  # Of each row of the float16 values.
    repairs: bool

    def times_matrix(self, values: Array, _: Block) -> Array:
        """A row can underflow only beside an entropy's peak, whose own gradient is tiny."""
        found, matrix = self.engine.times_matrix(values, self.rounded), self.rounded.matrix
        if not self.repairs or self.dz.applied is None or self.dz.applied.beta is None:
            return found
        layout = self.engine.plan
        classes = jnp.arange(matrix.shape[0 if layout.is_transposed else 1], dtype=jnp.int32)
        columns = matrix if layout.is_transposed else matrix.T

        def repair(rows: Array, found: Array) -> Array:
            exact, units = scaled(self._exact(columns, rows, classes), 1)
            again = in_units(_multiply("bc,cd->bd", exact, columns), units)
            return found.at[rows].set(again, mode="drop")

        # The matrix's entries are about 2¹³.
        is_faint = jnp.abs(found).max(1) < _FAINT * 2**13 * layout.classes**0.5
        is_faint &= self.dz.applied.beta[:, 0] != 0
        return self._for_each(is_faint, layout.width, repair, found)

    def over_examples(self, left: Array, values: Array, block: Block, result: Any) -> Array:
        rounded, units = scaled(left, 0)
        total = self.engine.over_examples(rounded, values, block, result, units)
        if not self.repairs or total.dtype == jnp.float16:
            return total
        layout, channels = self.engine.plan, jnp.arange(len(total), dtype=jnp.int32)[:, None]
        is_transposed = layout.gradient_is_transposed
        is_live = (left != 0).any(1, keepdims=True)  # The other rows may never have been written.

        def repair(classes: Array, total: Array) -> Array:
            columns = columns_of(self.rounded.matrix, classes, layout.is_transposed)
            both = self._exact(columns, None, classes), values.take(classes, 1, mode="clip")
            exact, used = (jnp.where(is_live, x, jnp.zeros_like(x)) for x in both)
            # Some TensorFloat-32 matmuls cut off the last bits, which would double the error.
            change = _multiply(
                "bd,bc->dc", *(lax.reduce_precision(x, 8, 10) for x in (left, exact))
            )
            change -= in_units(_multiply("bd,bc->dc", rounded, used), units.T)
            places = (classes[None], channels) if is_transposed else (channels, classes[None])
            return total.at[places].add(change, mode="drop")

        # The rows' errors add up at random, or in step if the rows are alike.
        few = rounded[:, :_WITNESSES].astype(jnp.float32)
        noise = jnp.maximum(jnp.linalg.norm(few, axis=0), jnp.abs(few.sum(0)))
        noise = in_units(noise[:, None], units.T[:_WITNESSES])
        is_faint = (jnp.abs(total[:_WITNESSES]) <= _FAINT * noise).all(0) & is_live.any()
        is_faint &= True if block.class_mask is None else block.class_mask[0, : len(is_faint)]
        for_each = partial(self._for_each, is_faint, sum(left.shape), repair)
        return for_each(total.T).T if is_transposed else for_each(total)

    def _exact(self, columns: Array, rows: Array | None, classes: Array) -> Array:
        """The values of these `rows`, or of all, for the `classes` that have these `columns`."""

        def own_rows(array: Array) -> Array:
            return array if rows is None or len(array) == 1 else array.take(rows, 0, mode="clip")

        def own(array: Array) -> Array:
            array = own_rows(array)
            return array if array.shape[1] == 1 else array.take(classes, 1, mode="clip")

        def is_listed(indices: Array) -> Array:
            return own_rows(indices)[:, :, None] == classes[None, None]

        block, dz = self.rounded, self.dz
        products = _multiply("bd,cd->bc", own_rows(block.features), columns)
        mask, vectors = jax.tree.map(own, (block.class_mask, block.vectors))
        hits = is_listed(block.indices).any(1)
        if hidden := block.hidden:
            is_excluded = None if hidden.excluded is None else is_listed(hidden.excluded).any(1)
            mask = Hidden(None, *jax.tree.map(own, hidden[1:])).mask(mask, hits, is_excluded)
        stored, _ = self.epilogue(Tile(products, hits, mask, vectors, jnp.tanh))
        values = storing.applied(stored, *jax.tree.map(own, (dz.applied, dz.class_weights)))
        if dz.indices is not None and dz.entries is not None:
            entries = jnp.where(is_listed(dz.indices), own_rows(dz.entries)[..., None], 0.0)
            values = jnp.where(is_listed(dz.indices).any(1), entries.sum(1), values)
        return values * (1 / own_rows(self.unit))

    def _for_each(
        self, is_chosen: Array, length: int, step: Callable[[Array, Array], Array], total: Array
    ) -> Array:
        """`step` gets a few of the chosen places at a time, the last ones padded out of range."""
        count = len(is_chosen)
        size = min(plan.at_a_look(self.engine.plan, length), count)

        def turn(state: tuple[Array, Array]) -> tuple[Array, Array]:
            places = jnp.nonzero(state[0], size=size, fill_value=count)[0].astype(jnp.int32)
            return state[0].at[places].set(False, mode="drop"), step(places, state[1])

        # A kernel's results do not say that they differ between devices.
        axes = mesh.varying_axes(*jax.tree.leaves((self.rounded, self.dz.factor)))
        start = mesh.varying(is_chosen, axes), mesh.varying(total, axes)
        return lax.while_loop(lambda state: state[0].any(), turn, start)[1]
