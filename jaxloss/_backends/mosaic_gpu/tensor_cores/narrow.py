"""For narrow features: logits, slopes and a gradient in one kernel, as in flash attention."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.chunked.epilogue import Epilogue, Matmuls
from jaxloss._backends.mosaic_gpu.intrinsics import accumulate
from jaxloss._backends.mosaic_gpu.launch import Refs, launch
from jaxloss._backends.mosaic_gpu.tensor_cores import epilogue as in_registers
from jaxloss._backends.mosaic_gpu.tensor_cores.tiles import TILE, as_matrix, swizzled, turned
from jaxloss._core.backend import Target
from jaxloss._core.job import Operands
from jaxloss._core.numerics import ceil_div

_ENOUGH_BLOCKS = 1024  # Several waves over the GPU, so that the last one counts for little.


@dataclasses.dataclass
class Narrow(Matmuls):
    """It saves the features' gradient, and sweeps again with classes as rows for the kernel's."""

    target: Target
    depth_unit: int = TILE
    skips_examples: bool = True

    def unit(self, depth: int) -> int:
        return TILE

    def stored_bytes(self, has_gradient: bool) -> float:
        return 8 / TILE**2  # Just the epilogue's table.

    def matrix(self, kernel: Array, depth: int, width: int) -> Array:
        return as_matrix(kernel, depth, self.target)

    def types(self, epilogue: Epilogue, inputs: Operands, wanted: set[str]) -> dict[str, Any]:
        return _types(epilogue, inputs, epilogue.sum_names(), "features" in wanted, by_class=False)

    def sweep(self, epilogue: Epilogue, inputs: Operands, outputs: dict[str, Any]) -> Operands:
        return _sweep(epilogue, inputs, outputs, by_class=False)

    def gradients(
        self, epilogue: Epilogue, inputs: Operands, arrays: Operands, wanted: dict[str, Any]
    ) -> Operands:
        found = {}
        if "features" in wanted:
            found["features"] = arrays["saved"].sum(0)
            if "at_label" in inputs:
                own = self.columns(inputs["matrix"], inputs["indices"][:, 0])
                found["features"] += inputs["at_label"][:, None] * own.astype(jnp.float32)
            found["features"] *= inputs["factor"][:, None]
        if wanted.keys() <= {"features"}:
            return found

        # This kernel is short of instructions. One factor for all examples can wait, because
        # the features of masked ones are 0.
        waits = epilogue.has_one_factor and "bias" not in wanted
        known = sorted(inputs.keys() & ({"at_label"} if waits else {"at_label", "factor"}))
        per_example = (*epilogue.per_example, *known)
        epilogue = dataclasses.replace(epilogue, per_example=per_example, sums_stored=True)
        types = _types(
            epilogue, inputs, ["stored"] * ("bias" in wanted), "kernel" in wanted, by_class=True
        )
        sums = {k: v.sum(0) for k, v in _sweep(epilogue, inputs, types, by_class=True).items()}
        if "kernel" in wanted:
            factor = inputs["factor"][jnp.abs(inputs["factor"]).argmax()] if waits else 1.0
            kernel = factor * inputs.get("logits.scale", jnp.ones(1))[0] * sums["saved"].T
            found["kernel"] = (
                kernel + wanted["kernel"] if isinstance(wanted["kernel"], Array) else kernel
            )
        return found | ({"bias": sums["stored"]} if "bias" in wanted else {})


def _types(
    epilogue: Epilogue, inputs: Operands, sums: list[str], has_gradient: bool, by_class: bool
) -> dict[str, Any]:
    rows, _, _, splits = _plan(epilogue, inputs, by_class)
    shape = splits, _length(epilogue, inputs, rows), inputs[rows].shape[1]
    types = {k: v for k, v in epilogue.sum_types(*shape[:2]).items() if k in sums}
    return types | ({"saved": jax.ShapeDtypeStruct(shape, jnp.float32)} if has_gradient else {})


def _length(epilogue: Epilogue, inputs: Operands, name: str) -> int:
    return epilogue.width if name == "matrix" else len(inputs[name])


def _plan(epilogue: Epilogue, inputs: Operands, by_class: bool) -> tuple[str, str, int, int]:
    """The rows, the columns, the warpgroups of a block, and the parts that the columns make."""
    rows, columns = ("matrix", "features") if by_class else ("features", "matrix")
    # As many warpgroups as have registers for the gradient.
    team = 3 if inputs[rows].shape[1] <= 128 else 2
    splits = ceil_div(_ENOUGH_BLOCKS, ceil_div(_length(epilogue, inputs, rows), team * TILE))
    return (
        rows,
        columns,
        team,
        max(min(splits, _length(epilogue, inputs, columns) // (8 * TILE)), 1),
    )


def _sweep(
    epilogue: Epilogue, inputs: Operands, arrays: dict[str, Any], by_class: bool
) -> Operands:
    """Partial sums along the rows, and `stored @ columns`, for the live examples.

    With examples as the rows that is the features' gradient; with classes, the kernel's.
    """
    rows, columns, team, splits = _plan(epilogue, inputs, by_class)
    depth, gradient, names = (
        inputs[rows].shape[1],
        "saved" in arrays,
        [name for name in arrays if name != "saved"],
    )
    stages = 8 if team == 3 else 4  # As many as fit beside the warpgroups' own rows.
    row_blocks = ceil_div(_length(epilogue, inputs, rows), team * TILE)

    def narrow_linear(index: Array, refs: Refs, outputs: Refs, scratch: Refs) -> None:
        tiles: dict[str, Any] = {"matrix": epilogue.width // TILE}
        tiles["features"] = lax.div(refs["live"][0] + TILE - 1, TILE)
        split, block = lax.div(index, row_blocks), lax.rem(index, row_blocks)
        visit = partial(visit_rows, tiles, split, block, refs, outputs, scratch)
        pl.when(block * team < tiles[rows])(visit) if rows == "features" else visit()

    def visit_rows(
        tiles: dict, split: Array, block: Array, refs: Refs, outputs: Refs, scratch: Refs
    ) -> None:
        member = lax.axis_index("warpgroup")
        # Spare warpgroups of the last block repeat its last tile.
        row = jnp.minimum(block * team + member, tiles[rows] - 1) * TILE
        share = lax.div(jnp.int32(tiles[columns] + splits - 1), splits)
        first = split * share
        steps = jnp.maximum(jnp.minimum(share, tiles[columns] - first), 0)

        def fetch(step: Any) -> None:
            stage = step & (stages - 1)
            source = refs[columns].at[pl.ds((first + step) * TILE, TILE)]
            plgpu.copy_gmem_to_smem(source, scratch["columns"].at[stage], scratch["full"].at[stage])

        def recycle(step: Array) -> None:
            """Frees the last step's stage, and refills the one that all left before that."""

            @pl.when((step >= 1) & (step - 1 + stages < steps))
            def _() -> None:
                plgpu.barrier_arrive(scratch["free"].at[(step - 1) & (stages - 1)])

            @pl.when((member == 0) & (step >= 2) & (step - 2 + stages < steps))
            def _() -> None:
                plgpu.barrier_wait(scratch["free"].at[(step - 2) & (stages - 1)])
                fetch(step - 2 + stages)

        own_rows, own_barrier = scratch["rows"].at[member], scratch["rows_full"].at[member]
        plgpu.copy_gmem_to_smem(refs[rows].at[pl.ds(row, TILE)], own_rows, own_barrier)
        pl.loop(0, jnp.where(member == 0, jnp.minimum(stages, steps), 0))(fetch)
        plgpu.barrier_wait(own_barrier)

        # Warpgroups take turns on the tensor cores, so that one multiplies while the others
        # take exponentials. Left alone they fall into step.
        def take_turn() -> None:
            plgpu.barrier_wait(scratch["turn"].at[member])

        def pass_turn() -> None:
            plgpu.barrier_arrive(scratch["turn"].at[lax.rem(member + 1, team)])

        def visit_columns(accumulator: Any = None) -> None:
            def step(step: Array, sums: Operands) -> Operands:
                stage = step & (stages - 1)
                tile = scratch["columns"].at[stage]
                corner = row, (first + step) * TILE
                finish = in_registers.prepare(
                    epilogue, refs, *(corner[::-1] if by_class else corner), names, by_class
                )
                plgpu.barrier_wait(scratch["full"].at[stage])

                def multiply(products: Any) -> Array:
                    plgpu.wgmma(products, own_rows, turned(tile))
                    pass_turn()
                    return products[...]

                products = pl.run_scoped(multiply, plgpu.ACC((TILE, TILE), jnp.float32))
                recycle(step)  # Waiting for the products also ended the last step's matmul.
                stored, found = finish(products)
                take_turn()
                if gradient:
                    accumulate(accumulator, stored, tile)
                return in_registers.merged(sums, found)

            pl.when(member == team - 1)(pass_turn)
            take_turn()
            sums = lax.fori_loop(0, steps, step, in_registers.no_sums(names))
            pl.when(member < team - 1)(pass_turn)
            for name, values in sums.items():
                outputs[name][split, pl.ds(row, TILE)] = values
            if gradient:
                outputs["saved"][split, pl.ds(row, TILE)] = accumulator[...]

        if gradient:
            pl.run_scoped(visit_columns, plgpu.ACC((TILE, depth), jnp.float32))
        else:
            visit_columns()

    scratch = {
        "rows": swizzled(team, TILE, depth),
        "columns": swizzled(stages, TILE, depth),
        "turn": plgpu.Barrier(num_barriers=team),
        "rows_full": plgpu.Barrier(num_barriers=team),
        "full": plgpu.Barrier(num_barriers=stages),
        "free": plgpu.Barrier(num_arrivals=team, num_barriers=stages),
    }
    grid = splits * row_blocks
    return launch(
        narrow_linear,
        in_registers.with_table(epilogue, inputs),
        arrays,
        grid=grid,
        scratch=scratch,
        warpgroups=team,
    )
