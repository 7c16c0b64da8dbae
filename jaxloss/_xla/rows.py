"""Every example at once, as a `Row`, in the form that XLA compiles best."""

import enum
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._formulas.row import PER_CLASS, Row, Tile, lowest
from jaxloss._job import Job, Operands
from jaxloss._mesh import first_column, mesh_of
from jaxloss._xla import fusion, sums

# Up to these sizes, more launches cost more than the work that one launch wastes.
_SMALL, _SMALL_IF_WIDE = 2**18, 2**21
_WIDE = 512
_WIDEST = 4096  # Wider rows take seconds to compile.
_SCATTERED = 64  # In narrower rows a CPU compares faster than it scatters.


class Plan(enum.Enum):
    # Each maximum, sum and gradient is a pass that computes its exponentials anew.
    PASSES = enum.auto()
    # One launch for the value and one for the gradient. XLA does this on a GPU if it finds
    # `x - max(x)` with no other use of that maximum. Its tiles waste work on large inputs.
    ONE_LAUNCH = enum.auto()
    # The gradient reads the exponentials that were summed: on a CPU memory is the cheaper.
    REUSE = enum.auto()


def plan_for(job: Job, operands: Operands, has_gradient: bool, sees_batch: bool) -> Plan:
    if fusion.on_cpu():
        return Plan.REUSE if has_gradient else Plan.PASSES
    uses_maximum_twice = "z_loss" in operands
    if not sees_batch or job.class_axis != -1 or job.class_shards or uses_maximum_twice:
        return Plan.PASSES
    size, width = operands["predictions"].size, operands["predictions"].shape[-1]
    is_small = size <= (_SMALL_IF_WIDE if width >= _WIDE else _SMALL)
    return Plan.ONE_LAUNCH if is_small and width <= _WIDEST else Plan.PASSES


class WholeRows(Row):
    def __init__(self, operands: Operands, axis: int, shards: tuple[str, ...], plan: Plan):
        self._axis, self._shards, self._plan = axis, shards, plan
        self._shape, self._dtype = operands["predictions"].shape, operands["predictions"].dtype
        self._arrays = {name: value for name, value in operands.items() if name in PER_CLASS}
        self.keeps_terms = plan == Plan.REUSE
        self._written: Array | None = None
        self.names = frozenset(self._arrays)
        self.size = self._shape[axis] * (lax.axis_size(shards) if shards else 1)
        self._first = first_column(shards, self._shape[axis])
        columns = fusion.columns(self._shape[axis])
        columns = jnp.expand_dims(columns, [a for a in range(-len(self._shape), 0) if a != axis])
        self.tile = self._arrays | {"column": columns + self._first}

    def max(self, of: Callable[[Tile], Operands]) -> Operands:
        local = partial(jnp.max, axis=self._axis, keepdims=True, initial=lowest(self._dtype))
        peaks = jax.tree.map(local, lax.stop_gradient(of(self.tile)))
        if self._plan != Plan.ONE_LAUNCH:  # The fence hides that pattern from XLA.
            peaks = jax.tree.map(fusion.fenced, peaks)
        return lax.pmax(peaks, self._shards) if self._shards else peaks

    def sum(self, of: Callable[[Tile], Operands]) -> Operands:
        if self.keeps_terms:
            found = jax.tree.map(self._sum_of_stored, of(self.tile))
        else:
            found = sums.along(self._axis, of, self.tile)
        return lax.psum(found, self._shards) if self._shards else found

    def at(self, index: Array) -> Tile:
        width = self._shape[self._axis]
        local = jnp.clip(index, 0, self.size - 1) - self._first

        def pick(array: Array) -> Array:
            found = jnp.take_along_axis(array, local, self._axis, mode="clip")
            if not self._shards:
                return found
            here = (local >= 0) & (local < width)
            own = jnp.where(here, found, jnp.zeros_like(found))
            return lax.psum(own, self._shards).astype(array.dtype)

        return jax.tree.map(pick, self._arrays)

    def value_at(self, index: Array, of: Callable[[Tile], Array]) -> Array:
        if self._plan != Plan.ONE_LAUNCH:
            return super().value_at(index, of)
        # A gather would split the launch, and use the maximum a second time.
        at_index = jnp.where(self.tile["column"] == index, of(self.tile), 0.0)
        return at_index.sum(self._axis, keepdims=True)

    def replace(self, tile: Tile, values: Array, index: Array, by: Array | float) -> Array:
        is_whole = fusion.on_one_cpu([values]) and mesh_of([values]).empty
        if not self.keeps_terms or not is_whole or self.size < _SCATTERED:
            return super().replace(tile, values, index, by)
        # The array is in memory anyway, and this spares a compare for each element.
        self._written = jnp.put_along_axis(
            values, index, by, self._axis, inplace=False, mode="drop"
        )
        return self._written

    def _sum_of_stored(self, terms: Array) -> Array:
        """The costly part of `terms` is in memory. If all of it is, there is nothing to fuse."""
        if terms is self._written:
            return fusion.fenced(terms.sum(self._axis, keepdims=True))
        return sums.along(self._axis, dict, {"terms": terms})["terms"]
