"""Chooses between XLA and a kernel, and keeps a kernel safe under every transformation."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss import _hardware, _mesh
from jaxloss._autodiff import differentiated_as
from jaxloss._job import Evaluate, Operands, slope_dtype


@dataclasses.dataclass(frozen=True)
class Routes:
    """The two ways to evaluate one loss."""

    xla: Evaluate
    # The same, for when no `vmap` can add to the operands, so that their size can steer it.
    xla_on_whole_batch: Evaluate
    kernel: Evaluate
    # The operands whose slopes the kernel gives.
    kernel_slopes: frozenset[str]
    # Why the kernel cannot take these operands, if it cannot.
    obstacle: Callable[[Operands], str | None]
    # Whether the kernel was measured to beat XLA on operands like these, for these slopes.
    kernel_wins: Callable[[Operands, frozenset[str]], bool]
    # Whether it still does if a cotangent other than 1 costs its gradient another pass.
    wins_rescaled: Callable[[Operands], bool]
    # Whether both routes take extra leading axes, so that `vmap` stays one launch.
    batches: bool


def select(routes: Routes, implementation: str | None) -> Evaluate:
    """The operands may include "unscaled", the flag from `_cotangent`."""
    forced = implementation == "mosaic_gpu"

    def evaluate(operands: Operands, wanted: frozenset[str]) -> tuple[Array, Operands]:
        operands = dict(operands)
        unscaled = operands.pop("unscaled", None)
        if implementation == "xla":
            return routes.xla(operands, wanted)
        blocked = _hardware.obstacle(forced) or _tracing_obstacle(operands, forced)
        others = wanted - routes.kernel_slopes
        if not _is_clear(blocked, forced) or (others and not forced):
            return routes.xla(operands, wanted)
        if not _fits(routes, operands, forced):
            return routes.xla(operands, wanted)
        value, slopes = _guarded(routes, forced, wanted - others)(operands, unscaled)
        return value, slopes | (routes.xla(operands, others)[1] if others else {})

    return evaluate


def _is_clear(obstacle: str | None, forced: bool) -> bool:
    if obstacle and forced:
        raise ValueError(
            f"implementation='mosaic_gpu' cannot be honoured: {obstacle}. "
            "Leave implementation=None to fall back on XLA."
        )
    return obstacle is None


def _fits(routes: Routes, operands: Operands, forced: bool) -> bool:
    """An empty input has nothing to launch, so it is no obstacle to a forced choice."""
    return _is_clear(routes.obstacle(operands), forced) and all(v.size for v in operands.values())


def _tracing_obstacle(operands: Operands, forced: bool) -> str | None:
    if any(jax.export.is_symbolic_dim(n) for value in operands.values() for n in value.shape):
        return "the kernels need static shapes"
    # With no mesh in sight, forcing the kernel is the user's word that nothing is sharded.
    trusted = forced and _mesh.mesh_of(operands.values()).empty
    if not trusted and _mesh.devices_unseen(operands.values()) > 1:
        return "under auto mesh axes XLA would gather its inputs; use explicit axes or shard_map"
    return None


def _guarded(routes: Routes, forced: bool, wanted: frozenset[str]) -> Callable:
    """The kernel, with a rule for `vmap` and XLA's derivatives for higher orders."""

    def xla(operands: Operands, route: Evaluate = routes.xla) -> tuple[Array, Operands]:
        value, slopes = route(operands, wanted)
        return value, {k: v.astype(slope_dtype(operands[k].dtype)) for k, v in slopes.items()}

    def kernel(operands: Operands) -> tuple[Array, Operands]:
        axes = _mesh.varying_axes(*operands.values())
        return jax.tree.map(partial(_mesh.varying, axes=axes), routes.kernel(operands, wanted))

    if not routes.batches:
        kernel = jax.custom_batching.sequential_vmap(kernel)

    def faster(operands: Operands, unscaled: Array | None) -> tuple[Array, Operands]:
        # Asked again, because `vmap` may since have grown the input past a limit.
        if not _fits(routes, operands, forced) or not (
            forced or routes.kernel_wins(operands, wanted)
        ):
            return xla(operands, routes.xla_on_whole_batch)
        if forced:
            return kernel(operands)
        on_gpu = kernel
        if wanted and unscaled is not None and not routes.wins_rescaled(operands):
            on_gpu = partial(lax.cond, unscaled.reshape(()), kernel, xla)
        # A host with a GPU can still be handed CPU arrays.
        return lax.platform_dependent(operands, cuda=on_gpu, default=xla)

    launch = _batched_in_front(faster, wanted) if routes.batches else faster
    return differentiated_as(launch, lambda operands, _: xla(operands))


def _batched_in_front(function: Callable, wanted: frozenset[str]) -> Callable:
    """Under `vmap`, calls `function` once with a new leading axis.

    The choice of route then sees the whole batch, and CUDA's grid limit does not apply.
    """
    batched = jax.custom_batching.custom_vmap(function)

    @batched.def_vmap
    def _(size: int, mapped: list, operands: Operands, unscaled: Array | None) -> tuple:
        operands = {k: v if mapped[0][k] else v[None] for k, v in operands.items()}
        for name in wanted | {"predictions"}:
            operands[name] = jnp.broadcast_to(operands[name], (size, *operands[name].shape[1:]))
        outputs = batched(operands, unscaled)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return batched
