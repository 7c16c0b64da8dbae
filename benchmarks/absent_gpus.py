"""Stands in for GPUs that are not here. Compiling for one needs JAX's CUDA plugin and `ptxas`."""

import contextlib
import dataclasses
from collections.abc import Iterator
from unittest import mock

import jax
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import utils

from jaxloss._backends import hardware

# The clock, the cache and the memory are an H100's. They only guide XLA's fusions.
_DESCRIPTION = """
platform_name: "CUDA"
device_description_str: "NVIDIA {name}"
dnn_version_info {{ major: 9 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
  core_count: {cores}  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: {shared}
  shared_memory_per_core: {all_shared}  l2_cache_size: 52428800
  device_memory_size: 85000000000  memory_bandwidth: 3350000000000
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}}
"""


def devices(count: int, name: str = "H100") -> list:
    jax.config.update("jax_platforms", "cpu")  # The plugin then compiles without a driver.
    jax.devices()
    gpu = hardware.GENERATIONS[name]
    description = _DESCRIPTION.format(
        name=name,
        major=gpu.capability[0],
        minor=gpu.capability[1],
        extension="feature_extension: ACCELERATED_FEATURES" * (gpu.capability >= hardware.HOPPER),
        cores=gpu.multiprocessors,
        shared=gpu.shared_memory,
        all_shared=gpu.shared_memory + 1024,
    )
    return topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=f"1x1x{count}"
    ).devices


@contextlib.contextmanager
def lowering_for(name: str) -> Iterator[None]:
    """Has Mosaic keep to the instructions of this GPU.

    Mosaic would ask the default device, which also cannot run those of a newer one.
    """
    capability = hardware.GENERATIONS[name].capability
    own = utils._infer_arch() if jax.default_backend() == "gpu" else capability
    with mock.patch.object(utils, "_infer_arch", lambda: min(own, capability)):
        yield


@contextlib.contextmanager
def running_as(name: str) -> Iterator[None]:
    """Has this machine's GPU keep to the limits of another, and to the instructions of both."""
    gpu_of, other = hardware.gpu_of, hardware.GENERATIONS[name]

    def limited(target: hardware.Target) -> hardware.Gpu | None:
        own = gpu_of(target)
        return own and dataclasses.replace(
            other,
            multiprocessors=min(own.multiprocessors, other.multiprocessors),
            shared_memory=min(own.shared_memory, other.shared_memory),
        )

    with mock.patch.object(hardware, "gpu_of", limited), lowering_for(name):
        yield
