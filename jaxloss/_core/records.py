"""The public dataclasses of arrays, as JAX sees them."""

import json

import jax


def record[T](kind: type[T]) -> type[T]:
    """Makes a dataclass a pytree that an export can store.

    Stored exports hold its name and the order of its fields, so neither may change.
    """
    return jax.export.register_pytree_node_serialization(
        jax.tree_util.register_dataclass(kind),
        serialized_name=f"jaxloss.{kind.__name__}",
        serialize_auxdata=lambda static: json.dumps(static).encode(),
        deserialize_auxdata=lambda stored: tuple(json.loads(stored)),
    )
