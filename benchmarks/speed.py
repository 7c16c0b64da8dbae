"""Checks that all libraries agree, then times them side by side: `python -m benchmarks.speed`."""

import argparse
import contextlib
import importlib.util
import math
import multiprocessing
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import serialize_executable

from benchmarks import (
    dense_jobs,
    dtype_jobs,
    inputs,
    layer_jobs,
    report,
    retrieval_jobs,
    spelling_jobs,
    timing,
    use_jobs,
)
from benchmarks.job import Job, Result

TABLES = {
    "dense-gpu": dense_jobs.gpu_jobs,
    "spellings-gpu": spelling_jobs.gpu_jobs,
    "layer-gpu": layer_jobs.gpu_jobs,
    "uses-gpu": use_jobs.gpu_jobs,
    "dtypes-gpu": dtype_jobs.gpu_jobs,
    "few-tokens-gpu": dtype_jobs.few_token_jobs,
    "retrieval-gpu": retrieval_jobs.gpu_jobs,
    "pairs-gpu": retrieval_jobs.pair_jobs,
    "ampere-gpu": lambda: dense_jobs.ampere_jobs() + layer_jobs.ampere_jobs(),
    "cpu": lambda: dense_jobs.cpu_jobs() + layer_jobs.cpu_jobs() + retrieval_jobs.cpu_jobs(),
}
AS_A100 = "as an A100"
OURS = ["jaxloss", AS_A100, "XLA path"]
PEERS = ["Optax", "tokamax", "PyTorch eager", "torch.compile", "Liger", "Cut Cross-Entropy"]
COPY_BYTES = 2**31
type Results = dict[str, dict[str, Result]]
processes = partial(ProcessPoolExecutor, mp_context=multiprocessing.get_context("spawn"))


class Compiled(NamedTuple):
    serialised: tuple
    temporary_bytes: int
    seconds: float


def chosen(names: list[str], pattern: str = "") -> list[Job]:
    return [job for table in names for job in TABLES[table]() if re.search(pattern, job.name)]


@jax.jit
def _norm(array: jax.Array) -> jax.Array:
    return jnp.linalg.norm(array.astype(jnp.float32).ravel())


def compile_jax(tables: list[str], title: str, name: str) -> Compiled | None:
    """One library's step for the job of this `title`."""
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"  # Many processes share the GPU.
    job = next(job for job in chosen(tables) if job.name == title)
    forced = partial(job.ours, implementation="xla") if job.also_xla else None
    ours = {"jaxloss": job.ours, "XLA path": forced, "matmuls": job.matmuls}
    ours[AS_A100] = job.ours if job.also_a100 else None
    if (function := (ours | {"Optax": job.optax} | job.others).get(name)) is None:
        return None
    jax.devices()
    jax.clear_caches()  # They do not tell one GPU from another.
    start = time.perf_counter()
    types = [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in job.inputs]
    if name != "matmuls" and job.moving:
        has_aux = isinstance(jax.eval_shape(function, *types), tuple)
        function = jax.value_and_grad(function, range(job.moving), has_aux)
    with contextlib.ExitStack() as pretences:
        if name == AS_A100:
            from benchmarks import absent_gpus  # It loads Mosaic, which a compile time must count.

            pretences.enter_context(absent_gpus.running_as("A100"))
        step = jax.jit(function).lower(*types).compile()
    seconds, size = time.perf_counter() - start, step.memory_analysis().temp_size_in_bytes
    return Compiled(serialize_executable.serialize(step), size, seconds)


def run_jax(tables: list[str], pattern: str) -> tuple[Results, str]:
    """Compiles everything before it times anything. Also tells the first job's compile times."""
    jobs, names = chosen(tables, pattern), [*OURS, "Optax", "tokamax", "matmuls"]
    alone = [(job.name, "Optax") for job in jobs if job.is_hot]
    with processes() as pool:
        submit = partial(pool.submit, compile_jax, tables)
        first = {name: submit(jobs[0].name, name) for name in ("jaxloss", "Optax")}
        seconds = [f"{c.seconds:.1f} s for {k}" for k, v in first.items() if (c := v.result())]
        wanted = ((job.name, name) for job in jobs for name in names)
        pending = {key: submit(*key) for key in wanted if key not in alone}
    with processes(1) as pool:  # XLA picks matmuls by timing them, which a busy GPU spoils.
        pending |= {key: pool.submit(compile_jax, tables, *key) for key in alone}
    importlib.import_module("jax.experimental.mosaic.gpu")  # A loaded kernel needs its runtime.
    results = {}
    for job in jobs:
        steps = {name: step for name in names if (step := pending[job.name, name].result())}
        arrays, load = inputs.draw(job.inputs), serialize_executable.deserialize_and_load
        calls = {name: partial(load(*step.serialised), *arrays) for name, step in steps.items()}
        checks = {
            k: [float(_norm(x)) for x in jax.tree.leaves(call())[:2]] for k, call in calls.items()
        }
        times = job.microseconds(calls, jax.block_until_ready)
        results[job.name] = {
            k: Result(times[k], steps[k].temporary_bytes, checks[k]) for k in steps
        }
        print(job.name, {name: round(value) for name, value in times.items()}, flush=True)
    return results, f"In a new process, “{jobs[0].name}” compiles in {' and '.join(seconds)}."


def run_torch(tables: list[str], pattern: str) -> Results:
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"  # JAX only draws the inputs here.
    from benchmarks.torch_peers import measure

    results = {}
    for job in chosen(tables, pattern):
        results[job.name] = measure(job)
        print(
            job.name, {k: round(v.microseconds) for k, v in results[job.name].items()}, flush=True
        )
    return results


def copy_microseconds() -> float:
    (array,) = inputs.draw((inputs.logits((COPY_BYTES // 8,), jnp.float32),))
    return timing.microseconds(
        {"": partial(jax.jit(lambda x: x + 1), array)}, jax.block_until_ready
    )[""]


def disagreements(results: Results) -> list[str]:
    return [
        f"{job}: {name} gives {result.checks}, but jaxloss {found['jaxloss'].checks}"
        for job, found in results.items()
        for name, result in found.items()
        if name != "matmuls"
        and not all(
            map(partial(math.isclose, rel_tol=3e-2), result.checks, found["jaxloss"].checks)
        )
    ]


def times_and_memory(jobs: list[Job], results: Results, copy_time: float | None) -> str:
    known = [*OURS, *PEERS, "matmuls"]
    columns = [name for name in known if any(name in results[job.name] for job in jobs)]
    times, memory = [], []
    for job in jobs:
        found = results[job.name]
        ours = found["jaxloss"].microseconds
        best = min((found[name].microseconds for name in PEERS if name in found), default=None)
        limit = copy_time and job.memory_bound and copy_time * job.bytes_moved / COPY_BYTES
        limit = found["matmuls"].microseconds if "matmuls" in found else limit
        ratios = [f"{best / ours:.2f}×" if best else "", f"{limit / ours:.0%}" if limit else ""]
        cells = [found.get(name) for name in columns]
        times.append([job.name, *ratios, *(f"{c.microseconds:.0f}" if c else "" for c in cells)])
        sizes = [None if c is None else c.temporary_bytes for c in cells]
        memory.append(
            [job.name, *("" if size is None else f"{size / 2**20:.0f}" for size in sizes)]
        )
    return (
        "**Microseconds a call**\n\n"
        + report.table(["job", "lead", "of limit", *columns], times)
        + "\n**Temporary memory, MiB**\n\n"
        + report.table(["job", *columns], memory)
    )


def in_a_process(function: Callable, *arguments: Any) -> Any:
    """So that one library's allocator does not starve the other."""
    with processes(1) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--only", default="", help="a regular expression for the jobs' names")
    parser.add_argument("--out", type=Path, default=report.RESULTS, help="where the table goes")
    arguments = parser.parse_args()

    selection = arguments.tables, arguments.only
    jobs = chosen(*selection)
    results, compile_times = in_a_process(run_jax, *selection)
    if importlib.util.find_spec("torch") and any(job.torch for job in jobs):
        for name, found in in_a_process(run_torch, *selection).items():
            results[name] |= found
    copy_time = copy_microseconds() if jax.default_backend() == "gpu" else None
    header = report.machine("torch", "liger_kernel", "cut_cross_entropy", "tokamax")
    header += f" A copy moves {COPY_BYTES / copy_time / 1e6:.2f} TB/s." if copy_time else ""
    for place, table in enumerate(arguments.tables):
        body = times_and_memory(chosen([table], arguments.only), results, copy_time)
        heading = header if place else f"{header} {compile_times}"
        report.publish(f"{heading}\n\n{body}", table, arguments.out)
    if found := disagreements(results):
        raise SystemExit("\n".join(["The table is void, because these disagree:", *found]))


if __name__ == "__main__":
    main()
