"""Looks for cliffs: cases that take over 1.5 times their Optax peer, and over a millisecond."""

import argparse
import contextlib
import fcntl
import itertools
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
from benchmarks import dense_jobs, inputs, jax_peers, layer_jobs, report, timing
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
    "positives": (dense_jobs.with_positives, jax_peers.positives, ("normal", "positives")),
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
    "linear": (layer_jobs.linear, jax_peers.linear, ()),
    "siglip": (layer_jobs.siglip, jax_peers.siglip, ()),
}
ELEMENTWISE = {"binary", "sigmoid", "focal", "positives"}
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


def means(loss: str, weighted: bool) -> dict[str, Callable]:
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

    return {"peer": peer, "ours": ours}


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


def is_cliff(times: dict[str, float]) -> bool:
    return times["ours"] > max(1.5 * times["peer"], 1000)


def measure(group: tuple[str, str, tuple[int, int], str]) -> dict[str, dict[str, float]]:
    """The microseconds of every case of one loss, shape and dtype."""
    loss, shape_name, shape, dtype = group
    cases = {}
    with holding(fcntl.LOCK_SH):
        every_array = inputs.draw(specs_of(loss, shape, dtype, loss != "siglip"))
        for weighted in (False,) if loss == "siglip" else (False, True):
            arrays = every_array[: len(specs_of(loss, shape, dtype, weighted))]
            for interface, wrap in interfaces(loss, len(arrays)).items():
                calls = {k: partial(wrap(f), *arrays) for k, f in means(loss, weighted).items()}
                jax.block_until_ready([call() for call in calls.values()])
                name = [loss, shape_name, dtype, interface, *["weights and mask"] * weighted]
                cases[", ".join(name)] = calls
    with holding(fcntl.LOCK_EX):
        timed = partial(
            timing.microseconds, wait=jax.block_until_ready, round_seconds=0.001, typical=min
        )
        found = {name: timed(calls, rounds=3) for name, calls in cases.items()}
        # A cliff may be noise.
        return found | {k: timed(cases[k], rounds=15) for k, v in found.items() if is_cliff(v)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for 'loss shape dtype'")
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    shapes = SHAPES["gpu" if jax.default_backend() == "gpu" else "cpu"]
    groups = [
        (loss, name, shapes[name], dtype)
        for loss, name, dtype in itertools.product(LOSSES, shapes, ["float32", "bfloat16"])
        if re.search(arguments.only, f"{loss} {name} {dtype}")
        and not (loss == "siglip" and name in ("narrow", "one row"))
    ]
    times: dict[str, dict[str, float]] = {}
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as pool:
        for found in pool.map(measure, groups):
            times |= found
    median = statistics.median(t["ours"] / t["peer"] for t in times.values())
    print(f"{report.machine()} Median over the peer, of {len(times)} cases: {median:.2f}.\n")
    cliffs = [
        [name, f"{t['ours']:.0f}", f"{t['peer']:.0f}"] for name, t in times.items() if is_cliff(t)
    ]
    print(report.table(["cliff", "jaxloss, µs", "peer, µs"], cliffs))


if __name__ == "__main__":
    main()
