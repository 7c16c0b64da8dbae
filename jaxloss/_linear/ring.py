"""Meets every example with every class when both are split over the same devices."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss import _mesh
from jaxloss._job import Evaluate, Operands


def evaluate(
    evaluate_block: Evaluate,
    axes: tuple[str, ...],
    travelling: tuple[str, ...],
    operands: Operands,
    wanted: frozenset[str],
) -> tuple[Array, Operands]:
    """This device's share of the loss, and the slopes of the sum over all devices.

    Blocks of classes go round a ring with their slopes beside them, and are home after
    one lap. Autodiff of that loop would instead keep a slope for every device passed.
    """
    devices = lax.axis_size(axes)
    onward = [(device, (device + 1) % devices) for device in range(devices)]

    def pass_on(arrays: Operands) -> Operands:
        return {
            k: lax.ppermute(v, axes, onward) if k in travelling else v for k, v in arrays.items()
        }

    def step(carried: tuple, _: None) -> tuple[tuple, None]:
        block, total, slopes = carried
        value, found = evaluate_block(operands | block, wanted)
        slopes = {name: slope + found[name].astype(slope.dtype) for name, slope in slopes.items()}
        return (pass_on(block), total + value, pass_on(slopes)), None

    dtype, varying = operands["weights"].dtype, _mesh.varying_axes(*operands.values())
    zeros = (
        jnp.zeros((), dtype),
        {name: jnp.zeros(operands[name].shape, dtype) for name in wanted},
    )
    zeros = jax.tree.map(lambda array: _mesh.varying(array, varying), zeros)
    block = {name: operands[name] for name in travelling if name in operands}
    (_, total, slopes), _ = lax.scan(step, (block, *zeros), length=devices)
    return total, slopes
