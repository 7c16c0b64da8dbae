"""Runs a job on each device's share of its operands, where a kernel is safe."""

import dataclasses
import math
from collections.abc import Callable, Container, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxloss._core import mesh
from jaxloss._core.formula import Role
from jaxloss._core.job import Job
from jaxloss._core.operands import Key, Operands, Part, Wanted, axes_of, linear_sides, part_of
from jaxloss._pipeline import dispatch
from jaxloss._pipeline.arguments import Request


@dataclasses.dataclass(frozen=True)
class Layout:
    """For each axis of the predictions, the mesh axes that it is split over."""

    axes: tuple[mesh.Shards, ...]
    # The operands that run along the last axis. A shard's shape cannot tell: it may be 1.
    per_class: frozenset[str] = frozenset()

    def shards(self, axes: Iterable[int]) -> mesh.Shards:
        return tuple(dict.fromkeys(name for axis in axes for name in self.axes[axis]))

    @property
    def ring(self) -> mesh.Shards:
        """The mesh axes that split both the examples and the classes."""
        examples = self.shards(range(len(self.axes) - 1))
        return tuple(name for name in self.shards([-1] if self.axes else []) if name in examples)

    def kept(self, job: Job) -> mesh.Shards:
        """The mesh axes that split the reduced loss."""
        return self.shards(axis for axis in range(-len(self.axes), 0) if axis not in job.sum_axes)


def on_each_shard(
    function: Callable[[Job, Operands, Layout], tuple[Array, Operands, Any]],
    request: Request,
    job: Job,
    operands: Operands,
) -> tuple[Array, Operands, Any]:
    """Calls `function` on each device, and joins its losses, statistics and findings."""
    rank, devices = len(job.shape(operands)), _mesh_of(operands.values())
    made = _layout(job, operands, devices)
    given = _given_layout(request, job, operands)
    per_class = given.per_class | {k for k, v in operands.items() if -1 in axes_of(k, v)}
    layout = Layout(tuple(map(tuple.__add__, given.axes, made.axes)), per_class)
    if job.by_row:
        job = dataclasses.replace(job, class_shards=layout.axes[job.class_axis])
    # A formula that takes a `Row` has summed over its classes already.
    done = layout.kept(job) + job.class_shards
    summed = tuple(name for name in layout.shards(job.sum_axes) if name not in done)
    used = made.shards(range(rank))

    def local(operands: Operands) -> tuple[Array, Operands, Any]:
        loss, statistics, findings = function(job, operands, layout)
        if used:
            findings = jax.tree.map(
                lambda x: lax.pmax(mesh.varying(x, frozenset(used)), used), findings
            )
        return lax.psum(loss, summed), statistics, findings

    def specs(among: Container[str]) -> dict[str, PartitionSpec]:
        return {name: _spec(axes_of(name, value), made, among) for name, value in operands.items()}

    if devices.explicit_axes:
        shardings = {k: NamedSharding(devices, v) for k, v in specs(devices.explicit_axes).items()}
        operands = jax.sharding.reshard(operands, shardings)
    if not used:
        return local(operands)
    loss_spec, example_spec = (
        _spec((None if axis in gone else axis for axis in range(-rank, 0)), made, used)
        for gone in (job.sum_axes, [job.class_axis])
    )
    # The default is every axis but those that a `vmap` holds. Auto axes that are not used
    # must stay auto, or the arrays would be gathered along them.
    manual = frozenset(used if set(devices.auto_axes) - set(used) else ())
    return jax.shard_map(
        local,
        mesh=devices,
        in_specs=(specs(used),),
        out_specs=(loss_spec, example_spec, PartitionSpec()),
        axis_names=manual,
    )(operands)


def _mesh_of(arrays: Iterable[Array]) -> AbstractMesh:
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in arrays)]
    return next((found for found in meshes if not found.empty), meshes[0])


def _given_layout(request: Request, job: Job, operands: Operands) -> Layout:
    """What the user says of a `shard_map` that is around the call."""
    axes: list[mesh.Shards] = [()] * len(job.shape(operands))
    if request.ring_name is not None:
        parts = (Part.KERNEL, Part.BIAS)
        per_class = {k for k in operands if part_of(k) in parts or job.role(k) is Role.CLASS}
        return Layout((mesh.as_shards(request.ring_name),) * 2, frozenset(per_class))
    if classes := mesh.as_shards(request.axis_name):
        name = job.formula.predictions
        predictions = operands[name if name in operands else Part.KERNEL.of(name)]
        if not axes or not set(classes) <= mesh.varying_axes(predictions):
            raise mesh.not_split_error(request.axis_name, "the predictions", "the class axis")
        axes[job.class_axis] = classes
    return Layout(tuple(axes))


def _layout(job: Job, operands: Operands, devices: AbstractMesh) -> Layout:
    """Splits each axis as the first operand that has it split does, predictions first."""
    shape, is_linear = job.shape(operands), bool(linear_sides(operands))
    axes: dict[int, mesh.Shards] = dict.fromkeys(range(-len(shape), 0), ())
    # One mesh axis can split both examples and classes if the classes can go round a ring.
    # They must then be independent, and no array may run along both.
    spans = [set(axes_of(name, value)) - {None} for name, value in operands.items()]
    are_apart = all(span == {-1} or -1 not in span for span in spans)
    has_ring = is_linear and not job.by_row and are_apart

    def parts(names: mesh.Shards) -> int:
        return math.prod(devices.shape[name] for name in names)

    def split(axis: int, name: str) -> bool:
        rivals = [other for other in axes if not has_ring or (other == -1) == (axis == -1)]
        is_free = all(name not in axes[other] for other in rivals)
        if fits := is_free and shape[axis] % parts((*axes[axis], name)) == 0:
            axes[axis] += (name,)
        return fits

    for name in sorted(operands, key=lambda name: (name != job.lead(operands), "." not in name)):
        spec = jax.typeof(operands[name]).sharding.spec.partitions
        for axis, names in zip(axes_of(name, operands[name]), spec, strict=False):
            if axis is not None and not axes[axis]:
                for mesh_axis in mesh.as_shards(names):
                    split(axis, mesh_axis)

    # Types do not show how auto axes split an array. Dense logits are left to the compiler,
    # because a wrong guess would move them. `LinearLogits` do not exist yet, so any will do.
    if is_linear and all(isinstance(size, int) and size for size in shape):
        for mesh_axis in (name for name in devices.auto_axes if devices.shape[name] > 1):
            *examples, classes = (shape[axis] // parts(axes[axis]) for axis in axes)
            # Every device needs all of the factor that is not split, so split the larger. Pairs
            # have no larger one, and go round a ring.
            by_class = are_apart and math.prod(examples) < classes
            for axis in sorted(axes, key=lambda axis: (axis == -1) != by_class):
                if split(axis, mesh_axis) and math.prod(shape[:-1]) != shape[-1]:
                    break
    return Layout(tuple(axes.values()))


def _spec(axes: Iterable[int | None], layout: Layout, among: Container[str]) -> PartitionSpec:
    shards = (() if axis is None else layout.axes[axis] for axis in axes)
    return PartitionSpec(*(tuple(name for name in s if name in among) or None for s in shards))


def localise(job: Job, operands: Operands, layout: Layout) -> Operands:
    """Counts `Positives` from this device's first class, and marks all as this device's own.

    The gradient of an operand that devices share is then summed once, after the backend ran.
    """
    if Key.INDICES in operands:
        first = mesh.first_index(job.shape(operands)[-1], layout.axes[-1])
        operands = operands | {Key.INDICES: operands[Key.INDICES] - first}
    everywhere = mesh.varying_axes(*operands.values())
    # What a `Row` has summed over its class shards is the same on all of them.
    per_example = everywhere - set(job.class_shards)
    return {
        name: mesh.varying(value, everywhere if job.in_tile(name) or "." in name else per_example)
        for name, value in operands.items()
    }


def evaluate(job: Job, layout: Layout, operands: Operands, wanted: Wanted) -> Operands:
    """`dispatch.evaluate` for this device's examples, with every class that they must meet.

    On a ring, blocks of classes go round with their gradients beside them, and are home after
    one lap. Autodiff of that loop would instead keep a gradient for every device passed.
    """
    if not layout.ring:
        return dispatch.evaluate(job, operands, wanted)
    # `ppermute` takes names in the mesh's order. Any lap will do: a block says where it starts.
    names = (*jax.sharding.get_abstract_mesh().axis_names, *layout.ring)
    ring, count = tuple(sorted(layout.ring, key=names.index)), lax.axis_size(layout.ring)
    onward = [(device, (device + 1) % count) for device in range(count)]
    travels = layout.per_class | {"first"}
    home = mesh.first_index(job.shape(operands)[-1], layout.axes[-1])

    def pass_on(arrays: Operands) -> Operands:
        moved = {name: value for name, value in arrays.items() if name in travels}
        return arrays | lax.ppermute(moved, ring, onward)

    def step(carried: tuple[Operands, Operands], _: None) -> tuple[tuple[Operands, Operands], None]:
        block, sums = carried
        visiting = operands | block
        shift = visiting.pop("first") - home
        if Key.INDICES in visiting:
            visiting[Key.INDICES] -= shift
        found = dispatch.evaluate(job, visiting, dict.fromkeys(wanted, job.dtype))
        return (pass_on(block), pass_on(jax.tree.map(jnp.add, sums, found))), None

    block = {name: value for name, value in (operands | {"first": home}).items() if name in travels}
    zeros = job.zeros(operands, dict.fromkeys(wanted, job.dtype))
    (_, sums), _ = lax.scan(step, (block, zeros), length=count)
    return {name: sums[name].astype(dtype) for name, dtype in wanted.items()}
