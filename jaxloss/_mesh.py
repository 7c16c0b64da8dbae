"""What an array's type says about sharding, and running a function on each shard."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

# For each axis of an array, the mesh axes that it is split over.
Layout = tuple[tuple[str, ...], ...]


def mesh_of(arrays: Iterable[Array]) -> AbstractMesh:
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def devices_unseen(arrays: Iterable[Array]) -> int:
    """Over how many devices the compiler may yet split these arrays."""
    mesh = mesh_of(arrays)
    if mesh.empty:
        # `jit` can shard a program whose types show no mesh.
        return jax.device_count()
    return math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def varying_axes(*arrays: Array) -> frozenset[str]:
    """The manual mesh axes along which any of `arrays` differs between devices."""
    return frozenset().union(*(jax.typeof(a).manual_axis_type.varying for a in arrays))


def varying(array: Array, axes: frozenset[str]) -> Array:
    missing = axes - varying_axes(array)
    return lax.pcast(array, tuple(sorted(missing)), to="varying") if missing else array


def axis_names(names: Any) -> tuple[str, ...]:
    return () if names is None else tuple(names) if isinstance(names, tuple | list) else (names,)


def layout_of(array: Array) -> Layout:
    spec = jax.typeof(array).sharding.spec
    return tuple(axis_names(spec[axis] if axis < len(spec) else None) for axis in range(array.ndim))


def first_column(shards: tuple[str, ...], width: int) -> Array | int:
    """Where this device's `width` classes start among all the classes."""
    return lax.axis_index(shards) * width if shards else 0


def local_columns(indices: Array, first: Array | int) -> Array:
    """Class indices counted from `first`. Earlier classes become -1, so their order is kept."""
    return jnp.maximum(indices - first, -1)


def on_each_shard(
    function: Callable[[dict[str, Array]], Array],
    operands: dict[str, Array],
    layouts: Mapping[str, Layout],
    output_layout: Layout,
) -> Array:
    """Runs `function` with the explicit mesh axes made manual, where kernels are safe."""
    mesh = mesh_of(operands.values())

    def spec(layout: Layout) -> PartitionSpec:
        return PartitionSpec(*(names or None for names in layout))

    specs = {name: spec(layouts[name]) for name in operands}
    placed = {
        name: jax.sharding.reshard(value, NamedSharding(mesh, specs[name]))
        for name, value in operands.items()
    }
    used = {name for layout in layouts.values() for names in layout for name in names}
    if not used:
        return function(placed)
    # Beside auto axes no kernel runs anyway. Otherwise the default is right: every axis
    # but those that a `vmap` holds.
    manual = frozenset(used if mesh.auto_axes else ())
    return jax.shard_map(
        function, mesh=mesh, in_specs=(specs,), out_specs=spec(output_layout), axis_names=manual
    )(placed)
