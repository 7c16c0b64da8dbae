"""The tiles that both tensor-core kernels work in."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._kernels.launch import Refs, filled

TILE = 64  # The rows of one tensor-core instruction.
BLOCK = 2 * TILE  # Examples and classes are padded to this.


def window(refs: Refs, name: str, index: Any, size: int, deep: Any = slice(None)) -> Any:
    """Some examples of the features, or some classes of the kernel."""
    part = pl.ds(index * size, size)
    return refs[name].at[part, deep] if name == "features" else refs[name].at[deep, part]


def turned(ref: Any, turn: bool = True) -> Any:
    return ref.transpose((1, 0)) if turn else ref


def swizzled(*shape: int) -> Any:
    transforms = plgpu.TilingTransform((8, TILE)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM(shape, jnp.bfloat16, transforms=transforms)


def no_sums() -> Array:
    """A zero for each row of a tile."""
    return filled((TILE,), 0.0, plgpu.Layout.WGMMA.reduce(1))
