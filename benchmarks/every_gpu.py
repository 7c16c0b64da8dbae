"""Compiles each family of kernels for each known GPU: `python -m benchmarks.every_gpu`.

It needs no GPU. `ptxas` refuses an instruction that a chip lacks, and this script refuses too much
shared memory, and registers that spill in a hot loop. It reads the machine code with `nvdisasm`.
"""

import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

import jaxloss
from benchmarks import absent_gpus, layer_jobs
from benchmarks.inputs import binary, head, indices, logits
from jaxloss._backends import hardware

BF16, F32 = jnp.bfloat16, jnp.float32
_integer = jaxloss.softmax_cross_entropy_with_integer_labels
_LONG, _LAYER = (512, 262144), (8192, 1024, 49152)

# name: (the loss, its inputs)
ANYWHERE = {
    "focal": (jaxloss.sigmoid_focal_loss, (logits(_LONG, BF16), binary(_LONG, BF16))),
    "odd rows": (_integer, (logits((4096, 50257), BF16), indices((4096,), 50257))),
    "longest rows": (_integer, (logits(_LONG, F32), indices(_LONG[:1], _LONG[1]))),
    "two long rows": (jaxloss.softmax_kl_divergence, (logits(_LONG, BF16),) * 2),
    "packed rows": (_integer, (logits((2**18, 160), F32), indices((2**18,), 160))),
    "medium rows": (_integer, (logits((2**18, 400), BF16), indices((2**18,), 400))),
    "head": (layer_jobs.language_model, head(*_LAYER)),
    "float32 head": (layer_jobs.language_model, head(*_LAYER, F32)),
}
WITH_WGMMA = {
    "narrow head": (layer_jobs.language_model, head(8192, 128, 49152)),
    "two heads": (layer_jobs.distillation, head(*_LAYER)[:2] * 2),
}


class Kernel(NamedTuple):
    name: str
    capability: tuple[int, int]
    shared_memory: int
    hot_spills: int

    @classmethod
    def dumped_at(cls, path: Path) -> Self:
        code, resources = path.read_text(), path.with_suffix(".resources.txt").read_text()
        (capability,) = re.findall(r"\.target\s+sm_(\d+)", code)
        (shared_memory,) = re.findall(r"smem_scratch_bytes=(\d+)", resources)
        return cls(path.stem, divmod(int(capability), 10), int(shared_memory), hot_spills(code))


def hot_spills(code: str) -> int:
    """How many instructions use local memory, in the loops that hold no other loop."""
    branches = re.finditer(r"@\S+\s+BRA\S* .*`\((\S+)\)", code)
    jumps = [(code.index(f"{branch[1]}:"), branch.start()) for branch in branches]
    # A loop that waits for a barrier is no more than a few lines.
    loops = [(start, end) for start, end in jumps if code.count("\n", start, end) > 10]
    return sum(
        len(re.findall(r"\b(LDL|STL)\b", code[start:end]))
        for start, end in loops
        if not any(start <= other and stop < end for other, stop in loops)
    )


def faults(name: str) -> list[str]:
    gpu, found = hardware.GENERATIONS[name], []
    sharding = jax.sharding.SingleDeviceSharding(*absent_gpus.devices(1, name))
    for job, (loss, specs) in (ANYWHERE | (WITH_WGMMA if gpu.has_wgmma else {})).items():
        types = [jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=sharding) for spec in specs]
        is_layer = "head" in job
        step = jax.value_and_grad(
            loss if is_layer else partial(loss, reduction="mean"), range(1 + is_layer)
        )
        with tempfile.TemporaryDirectory() as folder, absent_gpus.lowering_for(name):
            os.environ["MOSAIC_GPU_DUMP_TO"] = folder
            jax.jit(step).trace(*types).lower(lowering_platforms=("cuda",)).compile()
            kernels = [Kernel.dumped_at(path) for path in sorted(Path(folder).glob("*.sass_ctrl"))]
        found += [f"{name}, {job}: takes no kernel"] * (not kernels)
        for kernel in kernels:
            print(line := f"{name}, {job}: {kernel}", flush=True)
            fits = kernel.capability == gpu.capability and kernel.shared_memory <= gpu.shared_memory
            found += [line] * (not fits or kernel.hot_spills > 0)
    return found


def main() -> None:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(mp_context=context, max_tasks_per_child=1) as pool:
        found = [line for lines in pool.map(faults, hardware.GENERATIONS) for line in lines]
    if found:
        raise SystemExit("\n".join(["These fail:", *found]))


if __name__ == "__main__":
    main()
