"""Which classes compete with an example's label, and by what margin: retrieval's options."""

from functools import reduce
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._core import mesh
from jaxloss._core.operands import Key, Operands
from jaxloss._core.sparse_labels import dense

MARGIN = "margin"


class Hidden(NamedTuple):
    """The classes that are masked for each example apart, in far less room than a mask."""

    excluded: Any = None  # `[..., K]`, counted from the first class at hand. Never the label.
    class_ids: Any = None
    label_ids: Any = None

    @classmethod
    def of(cls, operands: Operands, first: Array | int) -> Self | None:
        excluded, *ids = map(operands.get, (Key.EXCLUDE, Key.CLASS_IDS, Key.LABEL_IDS))
        found = cls(None if excluded is None else excluded - first, *ids)
        return found if jax.tree.leaves(found) else None

    def mask(self, class_mask: Array | None, is_label: Any, is_excluded: Any = None) -> Array:
        """The classes that count. A kernel finds those that are excluded in its own way."""
        if is_excluded is None and self.excluded is not None:
            is_excluded = dense(self.excluded, None, is_label.shape[-1])
        masks = [class_mask, None if is_excluded is None else ~is_excluded]
        if self.class_ids is not None:
            masks.append((self.class_ids != self.label_ids) | is_label)
        return reduce(jnp.logical_and, (mask for mask in masks if mask is not None))


def compact(ids: Array, shards: mesh.Shards) -> Array:
    """For a vector of integers, int32 ones from 0 that are equal where those are."""
    if (split := jax.typeof(ids).sharding).mesh.explicit_axes and any(split.spec):
        whole = compact(jax.sharding.reshard(ids, split.update(spec=jax.P())), shards)
        return jax.sharding.reshard(whole, split)
    ordered = jnp.sort(lax.all_gather(ids, shards, tiled=True))
    return jnp.searchsorted(ordered, ids, method="scan_unrolled").astype(jnp.int32)
