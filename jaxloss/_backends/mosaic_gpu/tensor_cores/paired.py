"""Multiplies out both sides of a divergence, and runs its formula on each group of classes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from jaxloss._backends.head.plan import PAIRED_GROUP as GROUP
from jaxloss._backends.mosaic_gpu.intrinsics import fast_reciprocal
from jaxloss._backends.mosaic_gpu.launch import launch
from jaxloss._backends.mosaic_gpu.tensor_cores import tiles
from jaxloss._backends.mosaic_gpu.tensor_cores.matmul import Matmul, Scratch, send
from jaxloss._backends.mosaic_gpu.tensor_cores.tiles import LAYOUT, TILE, load_spread, spread
from jaxloss._core.formula import Group, Row, Tile, unmasked
from jaxloss._core.job import Job
from jaxloss._core.linear_logits import cap_slope, finish
from jaxloss._core.numerics import RECIPROCAL, lowest, using
from jaxloss._core.operands import MATRICES, Key, Operands, Part, layer_parts, linear_sides, part_of
from jaxloss._core.softmax import required

_SHAPE = (TILE, GROUP)


class Parts(NamedTuple):
    """In one side's products, less their scale: the slopes of a group's loss, and of its logit."""

    of_loss: Any
    of_logit: Any


class Groups(NamedTuple):
    """For each group and example, the loss, and each side's logit as a peak and a rest."""

    loss: Any
    logits: dict[str, tuple[Any, Any]]
    stored: Parts | None


def sweep(clusters: int, side: str | None, job: Job, operands: Operands) -> Groups:
    """It stores the `Parts` of `side`."""
    (examples, width), sides = job.shape(operands), linear_sides(operands)
    factors = [(operands[Part.FEATURES.of(k)], operands[Part.KERNEL.of(k)][0]) for k in sides]
    small = {
        name: job.decoded(name, value).astype(job.dtype)
        for name, value in operands.items()
        if part_of(name) not in MATRICES
        and (part_of(name) or job.role(name) or name == Key.CLASS_MASK)
    }
    product = Matmul(False, False, True, clusters, products=2)

    def paired(index: Array, refs: Any, outputs: Groups, scratch: Scratch) -> None:
        def begin(row: Array, column: Array, _: Array) -> Callable[..., None]:
            def load(name: str) -> Array:
                if small[name].size == 1:
                    return vectors[name][0]
                axis = int(small[name].shape[1] > 1)
                values = load_spread(vectors[name], (row, column)[axis], axis, _SHAPE)
                return values != 0 if name == Key.CLASS_MASK else values

            def store(*products: Array) -> None:
                tile = dict(zip(sides, products, strict=True)) | {k: load(k) for k in small}
                with using(RECIPROCAL, fast_reciprocal(LAYOUT)):
                    found, rows = _of_a_group(job, sides, side, tile), pl.ds(row, TILE)
                for ref, values in zip(
                    *map(jax.tree.leaves, (outputs[:2], found[:2])), strict=True
                ):
                    ref[lax.div(column, GROUP), rows] = values
                for start in range(0, GROUP, TILE):
                    for turn, ref in enumerate(outputs.stored or ()):
                        to = ref.at[rows, pl.ds(column + start, TILE)]
                        send(
                            scratch, turn, required(found.stored)[turn][:, start : start + TILE], to
                        )

            return store

        (matrices, vectors), depths = refs, (features.shape[1] for features, _ in factors)
        product.run(index, matrices, scratch, (examples, width, *depths), begin)

    each = ShapeDtypeStruct((width // GROUP, examples), job.dtype)
    stored = Parts(*[ShapeDtypeStruct((examples, width), jnp.bfloat16)] * 2) if side else None
    inputs = factors, {name: value.ravel() for name, value in small.items()}
    types = Groups(each, dict.fromkeys(sides, (each, each)), stored)
    return launch(paired, inputs, types, **product.launch_options(jnp.bfloat16, jnp.bfloat16))


def _of_a_group(job: Job, sides: list[str], side: str | None, tile: Tile) -> Groups:
    """`tile` holds the products."""
    tile = tile | {k: finish(tile[k], **layer_parts(tile, k), tanh=tiles.tanh) for k in sides}
    row = _InRegisters({name: value for name, value in tile.items() if job.in_tile(name)})
    saved: Group
    loss, saved = job.row_forward(row, {k: v for k, v in tile.items() if k not in row.names})
    merged, stored = saved.merged(tile), None
    if side:
        parts = job.formula.rule(tile, jnp.float32(1), saved)[side], merged[side][1]
        of_cap = cap_slope(tile[side], *(tile.get(p.of(side)) for p in (Part.SOFTCAP, Part.OUTER)))
        stored = Parts(*(unmasked(tile, part * of_cap) for part in parts))
    return Groups(loss.max(1), {k: (row.peaks[k], merged[k][0].max(1)) for k in sides}, stored)


class _InRegisters(Row):
    """A `Row` in registers. Its maxima and sums fill a tile, but are computed once a row."""

    def __init__(self, tile: Tile):
        self._tile = tile
        self.peaks: Operands = {}
        self.names, self.size = frozenset(tile), GROUP

    def max(self, of: Callable[[Tile], Operands]) -> Operands:
        self.peaks = {k: jnp.maximum(v.max(1), lowest(v.dtype)) for k, v in of(self._tile).items()}
        return {name: spread(peak, 0, _SHAPE) for name, peak in self.peaks.items()}

    def sum(self, of: Callable[[Tile], Operands]) -> Operands:
        return {name: spread(value.sum(1), 0, _SHAPE) for name, value in of(self._tile).items()}

    def at(self, index: Array) -> Tile:
        raise NotImplementedError("a formula with a label has no groups")
