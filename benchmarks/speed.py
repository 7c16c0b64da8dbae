"""Checks that all libraries agree, then times them side by side: `python -m benchmarks.speed`."""

import argparse
import importlib.util
import math
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp

from benchmarks import inputs, jobs, report, timing
from benchmarks.jobs import Job, Result

OURS = {"jaxloss": None, "kernel": "mosaic_gpu", "XLA": "xla"}
PEERS = ["Optax", "PyTorch eager", "torch.compile", "Liger", "Optax in a scan"]
COPY_BYTES = 2**31
Results = dict[str, dict[str, Result]]


def chosen(pattern: str) -> list[Job]:
    every = jobs.gpu_jobs() if jax.default_backend() == "gpu" else jobs.cpu_jobs()
    return [job for job in every if re.search(pattern, job.name)]


@jax.jit
def _norm(array: jax.Array) -> jax.Array:
    return jnp.linalg.norm(array.astype(jnp.float32).ravel())


def measure_jax(job: Job) -> dict[str, Result]:
    functions = {"jaxloss": job.ours, "Optax": job.optax} | job.others
    functions |= {
        name: partial(job.ours, implementation=path)
        for name, path in OURS.items()
        if path in job.paths
    }
    arrays, calls, found = inputs.draw(job.inputs), {}, {}
    for name, function in functions.items():
        if function is None:
            continue
        is_loss = name in OURS or name in PEERS
        differentiate = is_loss and job.moving
        step = jax.jit(
            jax.value_and_grad(function, range(job.moving)) if differentiate else function
        )
        try:
            memory = step.lower(*arrays).compile().memory_analysis().temp_size_in_bytes
        except ValueError as error:
            if "cannot be honoured" not in str(error):
                raise
            continue
        calls[name] = partial(step, *arrays)
        checks = [float(_norm(leaf)) for leaf in jax.tree.leaves(calls[name]())[:2] if is_loss]
        found[name] = memory, checks
    rounds = 41 if job.bytes_moved < 2**24 else 7  # Small jobs mostly time a noisy host.
    times = timing.microseconds(calls, jax.block_until_ready, rounds)
    return {name: Result(times[name], *found[name]) for name in calls}


def run_library(library: str, pattern: str) -> Results:
    if library == "torch":
        from benchmarks.torch_peers import measure
    else:
        measure = measure_jax
    results = {}
    for job in chosen(pattern):
        results[job.name] = measure(job)
        print(f"{job.name}: {results[job.name]}", flush=True)
    return results


def copy_microseconds() -> float:
    (array,) = inputs.draw((inputs.logits((COPY_BYTES // 8,), jnp.float32),))
    return timing.microseconds(
        {"": partial(jax.jit(lambda x: x + 1), array)}, jax.block_until_ready
    )[""]


def require_agreement(name: str, results: dict[str, Result]) -> None:
    ours = results["jaxloss"].checks
    for contender, result in results.items():
        if not all(map(partial(math.isclose, rel_tol=1e-2), result.checks, ours)):
            raise SystemExit(f"{name}: {contender} gives {result.checks}, but jaxloss {ours}")


def tables(selected: list[Job], results: Results, copy_time: float | None) -> str:
    known = [*OURS, *PEERS, "three matmuls"]
    columns = [name for name in known if any(name in found for found in results.values())]
    times, memory = [], []
    for job in selected:
        found = results[job.name]
        ours = found["jaxloss"].microseconds
        best = min((found[name].microseconds for name in PEERS if name in found), default=None)
        limit = copy_time and job.memory_bound and copy_time * job.bytes_moved / COPY_BYTES
        ratios = [f"{best / ours:.2f}×" if best else "", f"{limit / ours:.0%}" if limit else ""]
        cells = [found.get(name) for name in columns]
        times.append([job.name, *ratios, *(f"{c.microseconds:.0f}" if c else "" for c in cells)])
        sizes = [None if c is None else c.temporary_bytes for c in cells]
        memory.append(
            [job.name, *("" if size is None else f"{size / 2**20:.1f}" for size in sizes)]
        )
    rate = f" A copy moves {COPY_BYTES / copy_time / 1e6:.2f} TB/s." if copy_time else ""
    return (
        f"{report.machine('torch', 'liger_kernel')}{rate}\n\n**Microseconds a call**\n\n"
        + report.table(["job", "lead", "of limit", *columns], times)
        + "\n**Temporary memory, MiB**\n\n"
        + report.table(["job", *columns], memory)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the jobs' names")
    parser.add_argument("--out", type=Path, default=report.RESULTS, help="where the table goes")
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    selected = chosen(arguments.only)
    copy_time = copy_microseconds() if jax.default_backend() == "gpu" else None
    print(f"copy: {copy_time}", flush=True)
    results: Results = {job.name: {} for job in selected}
    for library in filter(importlib.util.find_spec, ["jax", "torch"]):
        # A process each, so that one library's allocator does not starve the other.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for name, found in pool.submit(run_library, library, arguments.only).result().items():
                results[name] |= found
    for name, found in results.items():
        require_agreement(name, found)
    report.publish(
        tables(selected, results, copy_time), f"speed-{jax.default_backend()}", arguments.out
    )


if __name__ == "__main__":
    main()
