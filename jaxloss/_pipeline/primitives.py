"""What the package's JAX primitives have in common."""

import contextlib
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.interpreters import ad, batching

from jaxloss._core.job import Job
from jaxloss._pipeline.internals import Primitive


def define(name: str, result_types: Callable[..., list], batch: Callable[..., tuple]) -> Any:
    """A primitive with several results, which even an eager call compiles."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(result_types)

    @primitive.def_impl
    def _(*operands: Array, **parameters: Any) -> list[Array]:
        # The debugging modes would answer a NaN by calling this function again.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            return jax.jit(partial(primitive.bind, **parameters))(*operands)

    def mapped(_: Any, operands: Sequence[Array], axes: Sequence, **parameters: Any) -> tuple:
        if any(axis is not None for axis in axes):
            return batch(operands, axes, **parameters)
        results = primitive.bind(*operands, **parameters)
        return results, [None] * len(results)

    batching.fancy_primitive_batchers[primitive] = mapped
    return primitive


@contextlib.contextmanager
def arithmetic_of(job: Job) -> Iterator[None]:
    """For rules and lowering, when the user's `with jax.enable_x64()` may have ended.

    Mosaic needs it off.
    """
    with jax.enable_x64(job.dtype == "float64"):
        yield


def is_moving(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0


def jvp_of_moving(function: Callable, primals: Sequence[Array], tangents: Sequence[Any]) -> tuple:
    """`jax.jvp` in only the arguments that move. For the others, `0 * inf` would give NaN."""
    places = [place for place, tangent in enumerate(tangents) if is_moving(tangent)]

    def of_moving(*moving: Array) -> Any:
        return function(
            *(dict(enumerate(primals)) | dict(zip(places, moving, strict=True))).values()
        )

    return jax.jvp(of_moving, [primals[i] for i in places], [tangents[i] for i in places])


def with_leading_axis(
    names: Sequence[str], arrays: Sequence[Array], axes: Sequence[int | None], whole: Container[str]
) -> dict[str, Array]:
    """Puts `vmap`'s axis in front. It has size 1 in shared operands that are not `whole`."""
    spread = jax.vmap(lambda *arrays: arrays, tuple(axes))(*arrays)
    return {
        name: array[None] if axis is None and name not in whole else in_front
        for name, array, axis, in_front in zip(names, arrays, axes, spread, strict=True)
    }
