"""What a backend must provide, and what it is told about the hardware."""

import dataclasses
from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array

from jaxloss._core.job import Job
from jaxloss._core.operands import Operands, Wanted


@dataclasses.dataclass(frozen=True)
class Target:
    """What a program is being compiled for."""

    # "cpu", "cuda", "tpu" or "other". None asks for plain code that JAX can differentiate.
    platform: str | None
    # Over how many devices the compiler may still split the arrays.
    devices: int = 1
    # The `jax.Device`s that may run it. An export knows of none.
    hardware: tuple[Any, ...] = ()

    def blank(self, like: Array) -> Array:
        """An array that will be overwritten. An export may not leave it uninitialised."""
        return jnp.empty_like(like) if self.hardware else jnp.zeros_like(like)


class Backend(Protocol):
    """One way to run a job. Each folder in `_backends` is a module with these four names."""

    # The value of `implementation=` that forces it.
    IMPLEMENTATION: str

    def unsupported(self, job: Job, operands: Operands, target: Target) -> str | None:
        """Why it cannot run this job, if it cannot."""

    def preferred(self, job: Job, operands: Operands, wanted: Wanted, target: Target) -> bool:
        """Whether it was measured to beat the backends after it on jobs like this."""

    def evaluate(self, job: Job, operands: Operands, wanted: Wanted, target: Target) -> Operands:
        """The loss and the gradients in `wanted`. XLA supplies any that it leaves out."""
