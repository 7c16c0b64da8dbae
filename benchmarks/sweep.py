"""Looks for slow corners: every loss, interface, shape and dtype beside its Optax peer."""

import argparse
import contextlib
import fcntl
import gc
import itertools
import json
import multiprocessing
import os
import re
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
from jax import Array

import jaxloss
from benchmarks import inputs, jax_peers, jobs, report, timing
from benchmarks.inputs import Input

SHAPES = {
    "gpu": {
        "tiny": (32, 10),
        "medium": (512, 1000),
        "large": (5120, 8192),
        "odd": (1021, 30011),
        "narrow": (2**21, 10),
        "one row": (1, 2**25),
    },
    "cpu": {
        "tiny": (32, 10),
        "medium": (128, 1000),
        "large": (1280, 2048),
        "odd": (331, 3001),
        "narrow": (2**17, 10),
        "one row": (1, 2**20),
    },
}
# name: (our function, the peer's terms, the kinds of the two inputs)
LOSSES: dict[str, tuple[Callable, Callable, tuple[str, ...]]] = {
    "binary": (jaxloss.binary_cross_entropy, jax_peers.binary, ("uniform", "binary")),
    "sigmoid": (jaxloss.sigmoid_binary_cross_entropy, jax_peers.sigmoid, ("normal", "binary")),
    "focal": (
        partial(jaxloss.sigmoid_focal_loss, alpha=0.25),
        jax_peers.focal,
        ("normal", "binary"),
    ),
    "positives": (jobs.with_positives, jax_peers.positives, ("normal", "positives")),
    "label": (jaxloss.label_cross_entropy, jax_peers.label, ("distribution", "index")),
    "categorical": (
        jaxloss.categorical_cross_entropy,
        jax_peers.categorical,
        ("distribution",) * 2,
    ),
    "kl": (jaxloss.kl_divergence, jax_peers.kl, ("log_distribution", "distribution")),
    "softmax": (jaxloss.softmax_cross_entropy, jax_peers.softmax, ("normal", "distribution")),
    "integer": (
        jaxloss.softmax_cross_entropy_with_integer_labels,
        jax_peers.integer,
        ("normal", "index"),
    ),
    "distillation": (
        partial(jaxloss.softmax_kl_divergence, temperature=2.0),
        jax_peers.distillation,
        ("normal",) * 2,
    ),
    "linear": (jobs.linear, jax_peers.linear, ()),
    "siglip": (jobs.siglip, jax_peers.siglip, ()),
}
ELEMENTWISE = {"binary", "sigmoid", "focal", "positives"}
NO_KERNEL = {"binary", "label", "categorical", "kl"}
LOCK = Path(tempfile.gettempdir()) / "jaxloss-sweep.lock"


@contextlib.contextmanager
def holding(kind: int) -> Iterator[None]:
    """Workers compile together, and time alone."""
    with LOCK.open("w") as file:
        fcntl.flock(file, kind)
        yield


def specs_of(loss: str, shape: tuple[int, int], dtype: Any, weighted: bool) -> tuple[Input, ...]:
    rows, classes = shape
    labels = {
        "index": inputs.indices((rows,), classes),
        "positives": inputs.indices((rows, 8), classes),
    }
    specs = tuple(
        labels.get(kind) or Input(kind, shape, dtype, 3 if kind == "normal" else 0.1)
        for kind in LOSSES[loss][2]
    )
    if loss == "linear":
        specs = inputs.layer(rows, 8 if rows == 1 else 64, classes, dtype)
    if loss == "siglip":
        specs = inputs.pairs(rows, 64, dtype)
    terms = shape if loss in ELEMENTWISE else (rows,)
    return specs + (Input("uniform", terms, dtype), Input("binary", terms, bool, 0.9)) * weighted


def means(loss: str, weighted: bool, large: bool) -> dict[str, Callable]:
    function, peer_terms, _ = LOSSES[loss]

    def ours(*arrays: Array, **options: Any) -> Array:
        if weighted:
            options |= {"weights": arrays[-2], "where": arrays[-1]}
        if loss != "siglip":
            options["reduction"] = "mean"
        return function(*arrays[: -2 if weighted else None], **options)

    def peer(*arrays: Array) -> Array:
        if not weighted:
            return peer_terms(*arrays).mean()
        return (peer_terms(*arrays[:-2]) * arrays[-2]).mean(where=arrays[-1])

    paths = ["xla", "mosaic_gpu"] if large and loss not in NO_KERNEL else []
    return {"peer": peer, "ours": ours} | {
        path: partial(ours, implementation=path) for path in paths
    }


def interfaces(loss: str, count: int) -> dict[str, Callable[[Callable], Callable]]:
    moving = (0, 1) if loss in ("linear", "siglip") else 0
    found = {
        "eager": lambda f: f,
        "jit": jax.jit,
        "grad": lambda f: jax.jit(jax.value_and_grad(f, moving)),
    }
    if loss != "siglip":  # Its examples are not independent.
        in_axes = [None if (loss, i) == ("linear", 1) else 0 for i in range(count)]
        found["vmap of grad"] = lambda f: jax.jit(jax.vmap(jax.grad(f), in_axes))
    return found


def measure(group: tuple[str, str, tuple[int, int], str]) -> list[dict[str, Any]]:
    loss, shape_name, shape, dtype = group
    # Forcing the last layer's kernel on ten classes pads them, which no default would do.
    padded = (loss, shape_name) == ("linear", "narrow")
    large = jax.default_backend() == "gpu" and shape[0] * shape[1] >= 2**24 and not padded
    cases = []
    with holding(fcntl.LOCK_SH):
        # Collecting the caches of earlier cases takes seconds, which a first call would be charged.
        gc.collect()
        gc.freeze()
        every_array = inputs.draw(specs_of(loss, shape, dtype, loss != "siglip"))
        for weighted in (False,) if loss == "siglip" or shape_name == "tenth" else (False, True):
            arrays = every_array[: len(specs_of(loss, shape, dtype, weighted))]
            for interface, wrap in interfaces(loss, len(arrays)).items():
                if shape_name == "tenth" and interface != "grad":
                    continue
                calls, first = {}, {}
                # Eager calls take the route of `jit`. The last layer's kernels map one by one.
                both_paths = interface != "eager" and (loss, interface) != (
                    "linear",
                    "vmap of grad",
                )
                for name, function in means(loss, weighted, large and both_paths).items():
                    call = partial(wrap(function), *arrays)
                    try:
                        first[name] = timing.seconds_for(call, jax.block_until_ready)
                        calls[name] = call
                    except ValueError as error:
                        if "cannot be honoured" not in str(error):
                            raise
                record = {
                    "loss": loss,
                    "shape": shape_name,
                    "dtype": dtype,
                    "weighted": weighted,
                    "interface": interface,
                    "first": first,
                }
                if interface == "grad":
                    record["temporary"] = (
                        calls["ours"]
                        .func.lower(*arrays)
                        .compile()
                        .memory_analysis()
                        .temp_size_in_bytes
                    )
                cases.append((record, calls))
    with holding(fcntl.LOCK_EX):
        for record, calls in cases:
            record["times"] = timing.microseconds(calls, jax.block_until_ready, 5, 0.001, min)
            if over_peer(record) > 1.1 or over_best_path(record) > 1.1:  # Is it noise?
                record["times"] = timing.microseconds(calls, jax.block_until_ready, 25, 0.001, min)
    return [record for record, _ in cases]


def over_peer(record: dict[str, Any]) -> float:
    return record["times"]["ours"] / record["times"]["peer"]


def over_best_path(record: dict[str, Any]) -> float:
    times = record["times"]
    return times["ours"] / min(time for name, time in times.items() if name != "peer")


def describe(record: dict[str, Any]) -> str:
    parts = [record[key] for key in ("loss", "shape", "dtype", "interface")]
    return ", ".join(parts + ["weights and mask"] * record["weighted"])


def summary(records: list[dict[str, Any]]) -> str:
    tenths = {(r["loss"], r["dtype"]): r for r in records if r["shape"] == "tenth"}
    records = [r for r in records if r["shape"] != "tenth"]
    whole = [
        r
        for r in records
        if (r["shape"], r["interface"], r["weighted"]) == ("large", "grad", False)
        and (r["loss"], r["dtype"]) in tenths
    ]

    def growth(of: Callable[[dict], float]) -> Callable[[dict], float]:
        return lambda r: of(r) / of(tenths[r["loss"], r["dtype"]])

    measures: list[tuple[str, list, Callable[[dict], float], float]] = [
        (
            "compiled, time over the peer's",
            [r for r in records if r["interface"] != "eager"],
            over_peer,
            1.1,
        ),
        (
            "eager, time over the peer's",
            [r for r in records if r["interface"] == "eager"],
            over_peer,
            1.5,
        ),
        (
            "default, time over our better path's",
            [r for r in records if "xla" in r["times"]],
            over_best_path,
            1.1,
        ),
        (
            "first call, seconds beyond the peer's",
            records,
            lambda r: r["first"]["ours"] - r["first"]["peer"],
            2,
        ),
        ("ten times the rows, time", whole, growth(lambda r: r["times"]["ours"]), 12),
        (
            "ten times the rows, temporary memory",
            whole,
            growth(lambda r: r["temporary"] + 2**20),
            12,
        ),
    ]
    rows = []
    for name, cases, of, bound in measures:
        if cases:
            found, worst = list(map(of, cases)), max(cases, key=of)
            over = f"{sum(value > bound for value in found)} over {bound}"
            rows.append(
                [
                    name,
                    str(len(cases)),
                    f"{statistics.median(found):.2f}",
                    over,
                    f"{of(worst):.2f}",
                    describe(worst),
                ]
            )
    return f"{report.machine()}\n\n" + report.table(
        ["measure", "cases", "median", "misses", "worst", "worst case"], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for 'loss shape dtype'")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--out", type=Path, default=report.RESULTS, help="where the table goes")
    parser.add_argument("--records", type=Path, default=os.devnull, help="a file for every case")
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    shapes = SHAPES["gpu" if jax.default_backend() == "gpu" else "cpu"]
    shapes = shapes | {"tenth": (shapes["large"][0] // 10, shapes["large"][1])}
    groups = [
        (loss, name, shapes[name], dtype)
        for loss, name, dtype in itertools.product(LOSSES, shapes, ["float32", "bfloat16"])
        if re.search(arguments.only, f"{loss} {name} {dtype}")
        and not (loss == "siglip" and name in ("narrow", "one row", "tenth"))
    ]
    records = []
    context = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(arguments.workers, context) as pool,
        arguments.records.open("w") as log,
    ):
        for found in pool.map(measure, groups):
            records += found
            print(*map(json.dumps, found), sep="\n", file=log, flush=True)
    report.publish(summary(records), f"sweep-{jax.default_backend()}", arguments.out)


if __name__ == "__main__":
    main()
