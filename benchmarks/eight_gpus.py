"""Compiles data-parallel steps for eight H100s, and shows which keep their kernels.

No GPU is needed, only JAX's CUDA plugin and `ptxas`. Nothing is run or timed.
"""

import argparse
import itertools
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxloss
from benchmarks import inputs, jobs, report
from jaxloss import _hardware

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100"
dnn_version_info { major: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 85000000000  memory_bandwidth: 3350000000000
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""
BF16, SHAPE = jnp.bfloat16, (65536, 8192)
# name: (the loss, its inputs, which of them are split over the devices)
STEPS = {
    "sigmoid": (
        partial(jaxloss.sigmoid_binary_cross_entropy, reduction="mean"),
        (inputs.logits(SHAPE, BF16), inputs.binary(SHAPE, bool)),
        (0, 1),
    ),
    "softmax": (
        partial(jaxloss.softmax_cross_entropy_with_integer_labels, reduction="mean"),
        (inputs.logits(SHAPE, BF16), inputs.indices(SHAPE[:1], SHAPE[1])),
        (0, 1),
    ),
    "linear": (jobs.linear, inputs.layer(32768, 128, 65536, BF16), (0, 2)),
    "SigLIP": (jobs.siglip, inputs.pairs(32768, 768, BF16), (0, 1)),
}
MODES = ["shard_map", "explicit axes", "auto axes"]


def compiled_text(name: str, mode: str, devices: list) -> str:
    loss, specs, split = STEPS[name]
    axis_type = AxisType.Auto if mode == "auto axes" else AxisType.Explicit
    mesh = Mesh(np.array(devices), ("data",), (axis_type,))
    layouts = tuple(PartitionSpec(*["data"] * (i in split)) for i in range(len(specs)))

    moving = (0, 1) if name in ("linear", "SigLIP") else (0,)
    step = jax.value_and_grad(loss, moving)
    if mode == "shard_map":
        local = jax.grad(partial(loss, axis_name="data") if name == "SigLIP" else loss, moving)
        step = jax.shard_map(local, mesh=mesh, in_specs=layouts, out_specs=layouts[: len(moving)])
    arguments = [
        jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=NamedSharding(mesh, layout))
        for spec, layout in zip(specs, layouts, strict=True)
    ]
    return jax.jit(step).lower(*arguments).compile().as_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=report.RESULTS, help="where the table goes")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")  # The plugin then compiles without a driver.
    jax.devices()
    devices = topologies.get_topology_desc(
        platform="cuda", target_config=H100, topology="1x1x8"
    ).devices

    cells = {}
    for name, mode in itertools.product(STEPS, MODES):
        with mock.patch.object(_hardware, "compute_capability", lambda: _hardware.HOPPER):
            text = compiled_text(name, mode, devices)
        has_kernel, gathers = 'custom_call_target="mosaic_gpu' in text, " all-gather" in text
        cells[name, mode] = ("kernel" if has_kernel else "XLA") + ", gathers" * gathers
        if mode != "auto axes" and cells[name, mode] != "kernel":
            raise SystemExit(f"{name} under {mode}: {cells[name, mode]}")
    rows = [[name, *(cells[name, mode] for mode in MODES)] for name in STEPS]
    table = report.table(["loss", *MODES], rows)
    text = f"Compiled for 8 H100s with jax {jax.__version__}.\n\n{table}"
    report.publish(text, "eight-gpus", arguments.out)


if __name__ == "__main__":
    main()
