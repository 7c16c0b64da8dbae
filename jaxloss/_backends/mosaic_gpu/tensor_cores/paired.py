"""Multiplies out both sides of a divergence, and runs its formula on each group of classes."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.chunked.epilogue import cap_slope
from jaxloss._backends.mosaic_gpu.intrinsics import fast_reciprocal
from jaxloss._backends.mosaic_gpu.launch import Refs, launch
from jaxloss._backends.mosaic_gpu.tensor_cores.matmul import COLUMNS, ROWS, Matmul, send
from jaxloss._backends.mosaic_gpu.tensor_cores.tiles import (
    LAYOUT,
    TILE,
    load_spread,
    spread,
    swizzled,
    tanh,
)
from jaxloss._core.formula import Group, Row, Tile, unmasked
from jaxloss._core.job import LOSS, Job, Operands, layer_parts, linear_sides
from jaxloss._core.linear_logits import finish
from jaxloss._core.numerics import lowest, using_reciprocal

EXAMPLES, GROUP = 2 * ROWS, COLUMNS // 2
_SHAPE = (TILE, GROUP)


def sweep(clusters: int, moving: str | None, job: Job, operands: Operands) -> Operands:
    """For each group and example, the loss, and each side's logit as a "peak" and a "rest".

    For the products of the side that is `moving`, less their scale, also the "gradient" of
    each group's loss, and the "slopes" of each group's logit.
    """
    (examples, width), sides = job.shape(operands), linear_sides(operands)
    factors = tuple((f"{side}.features", f"{side}.kernel") for side in sides)
    matrices = {k: operands[k].reshape(operands[k].shape[-2:]) for pair in factors for k in pair}
    small = {
        name: job.decoded(name, value).astype(job.dtype)
        for name, value in operands.items()
        if name not in matrices and ("." in name or job.role(name) or name == "class_mask")
    }
    product = Matmul(factors, False, True, True, clusters)

    def paired(index: Array, refs: Refs, outputs: Refs, scratch: Refs) -> None:
        def begin(row: Array, column: Array, _: Array) -> Callable[..., None]:
            def load(name: str) -> Array:
                if small[name].size == 1:
                    return refs[name][0]
                axis = int(small[name].shape[1] > 1)
                values = load_spread(refs[name], (row, column)[axis], axis, _SHAPE)
                return values != 0 if name == "class_mask" else values

            def store(*products: Array) -> None:
                tile = dict(zip(sides, products, strict=True)) | {k: load(k) for k in small}
                with using_reciprocal(fast_reciprocal(LAYOUT)):
                    of_group, of_class = _of_a_group(job, sides, moving, tile)
                rows = pl.ds(row, TILE)
                for name, values in of_group.items():
                    outputs[name][lax.div(column, GROUP), rows] = values
                for start in range(0, GROUP, TILE):
                    for turn, (name, values) in enumerate(of_class.items()):
                        to = outputs[name].at[rows, pl.ds(column + start, TILE)]
                        send(scratch, turn, values[:, start : start + TILE], to)

            return store

        depths = (matrices[features].shape[1] for features, _ in factors)
        product.run(index, refs, scratch, (examples, width, *depths), begin)

    names = [LOSS, *(f"{side} {part}" for side in sides for part in ("peak", "rest"))]
    types = dict.fromkeys(names, ShapeDtypeStruct((width // GROUP, examples), job.dtype))
    if moving:
        stored = ShapeDtypeStruct((examples, width), jnp.bfloat16)
        types |= {"gradient": stored, "slopes": stored}
    inputs = matrices | {name: value.ravel() for name, value in small.items()}
    return launch(paired, inputs, types, **product.launch_options(jnp.bfloat16))


def combined(swept: Operands, factors: Operands) -> Array:
    """The sum of the arrays that `sweep` stored, each times its factors `[groups, examples]`.

    It overwrites one of them. XLA would take the memory for a third.
    """
    groups, examples = factors["gradient"].shape

    def combine(index: Array, refs: Refs, outputs: Refs, scratch: Refs) -> None:
        row, group = lax.div(index, groups) * TILE, lax.rem(index, groups)
        window = pl.ds(row, TILE), pl.ds(group * GROUP, GROUP)
        for name in factors:
            source = (refs | outputs)[name].at[window]
            plgpu.copy_gmem_to_smem(source, scratch[name], scratch["loaded"])
        tiles = {k: load_spread(refs[f"{k} factor"].at[group], row, 0, _SHAPE) for k in factors}
        plgpu.barrier_wait(scratch["loaded"])
        # A group that does not count may hold NaN.
        first, second = (
            jnp.where(factor == 0, 0.0, factor * scratch[name][...].astype(factor.dtype))
            for name, factor in tiles.items()
        )
        scratch["gradient"][...] = (first + second).astype(jnp.bfloat16)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(scratch["gradient"], outputs["gradient"].at[window])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    inputs = {f"{name} factor": v for name, v in factors.items()} | {"slopes": swept["slopes"]}
    scratch = {name: swizzled(*_SHAPE) for name in factors} | {
        "loaded": plgpu.Barrier(num_arrivals=2)
    }
    grid = groups * examples // TILE
    return launch(combine, inputs, {"gradient": swept["gradient"]}, grid=grid, scratch=scratch)[
        "gradient"
    ]


def _of_a_group(
    job: Job, sides: list[str], moving: str | None, tile: Tile
) -> tuple[Operands, Operands]:
    """What `sweep` gives for each example, and for each logit. `tile` holds the products."""
    tile = tile | {side: finish(tile[side], **layer_parts(tile, side), tanh=tanh) for side in sides}
    row = _InRegisters({name: value for name, value in tile.items() if job.in_tile(name)})
    saved: Group
    loss, saved = job.row_forward(row, {k: v for k, v in tile.items() if k not in row.names})
    merged = saved.merged(tile)
    of_group = {LOSS: loss.max(1)} | {f"{side} peak": row.peaks[side] for side in sides}
    of_group |= {f"{side} rest": merged[side][0].max(1) for side in sides}
    if not moving:
        return of_group, {}
    gradient = job.formula.rule(tile, jnp.float32(1), saved)[moving]
    of_cap = cap_slope(tile[moving], tile.get(f"{moving}.softcap"))
    of_class = {"gradient": gradient, "slopes": merged[moving][1]}
    return of_group, {name: unmasked(tile, value * of_cap) for name, value in of_class.items()}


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
