"""Compiles sharded steps for eight H100s, and shows which keep their kernels.

No GPU is needed, only JAX's CUDA plugin and `ptxas`. Nothing is run or timed.
"""

import argparse
import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxloss
from benchmarks import absent_gpus, inputs, jax_peers, layer_jobs, report

BF16, SHAPE, ROWS = jnp.bfloat16, (65536, 8192), P("x")
_sigmoid = partial(jaxloss.sigmoid_binary_cross_entropy, reduction="mean")
_softmax = partial(jaxloss.softmax_cross_entropy_with_integer_labels, reduction="mean")
_SOFTMAX_INPUTS = inputs.logits(SHAPE, BF16), inputs.indices(SHAPE[:1], SHAPE[1])
_HEAD = layer_jobs.language_model, inputs.head(65536, 1024, 131072)
_PAIRS = inputs.pairs(32768, 768, BF16)
# name: (the loss, its inputs, how each is split, the options that it needs inside `shard_map`)
STEPS = {
    "sigmoid": (
        _sigmoid,
        (inputs.logits(SHAPE, BF16), inputs.binary(SHAPE, bool)),
        (ROWS, ROWS),
        {},
    ),
    "softmax": (_softmax, _SOFTMAX_INPUTS, (ROWS, ROWS), {}),
    "head, data-parallel": (*_HEAD, (ROWS, P(), ROWS), {}),
    "head, FSDP": (*_HEAD, (ROWS, ROWS, ROWS), None),
    "head, classes split": (*_HEAD, (P(), P(None, "x"), P()), {"axis_name": "x"}),
    "distillation, classes split": (
        layer_jobs.distillation,
        inputs.head(8192, 1024, 131072)[:2] * 2,
        (P(), P(None, "x")) * 2,
        {"axis_name": "x"},
    ),
    "sigmoid last layer": (
        layer_jobs.linear,
        inputs.layer(32768, 128, 65536, BF16),
        (ROWS, P(), ROWS),
        {},
    ),
    "SigLIP": (layer_jobs.siglip, _PAIRS, (ROWS, ROWS, P(), P()), {"axis_name": "x"}),
    "CLIP": (layer_jobs.clip, _PAIRS[:3], (ROWS, ROWS, P()), {"axis_name": "x"}),
}
MODES = ["shard_map", "explicit axes", "auto axes"]
# For auto axes: how the features and the kernel matrix of one head are split.
SPLIT_HEAD = inputs.head(8192, 2048, 128256, jnp.float32)
SPLITS = {"by class": (P(), P(None, "x")), "by depth": (ROWS, ROWS), "not at all": (ROWS, P())}
_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


def compiled(step: Callable, specs: tuple, layouts: tuple, mode: str, devices: list) -> Any:
    """`step` gives one result for each of its leading inputs, split as that is."""
    axis_type = AxisType.Auto if mode == "auto axes" else AxisType.Explicit
    mesh, results = Mesh(np.array(devices), ("x",), (axis_type,)), 1 + (len(specs) > 2)
    if mode == "shard_map":
        step = jax.shard_map(step, mesh=mesh, in_specs=layouts, out_specs=layouts[:results])
    shardings = tuple(NamedSharding(mesh, layout) for layout in layouts)
    types = [
        jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=s)
        for spec, s in zip(specs, shardings, strict=True)
    ]
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        step = jax.jit(step, out_shardings=shardings[:results], donate_argnums=range(results))
        traced = step.trace(*types)
    return traced.lower(lowering_platforms=("cuda",)).compile()


def compiled_text(loss: Callable, specs: tuple, layouts: tuple, mode: str, devices: list) -> str:
    step = jax.grad(loss, (0,) if len(specs) == 2 else (0, 1))
    return compiled(step, specs, layouts, mode, devices).as_text()


def largest(types: str) -> int:
    """The elements of the largest array among HLO's `types`."""
    shapes = re.findall(r"\[([\d,]+)]", types)
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)


def describe(text: str) -> str:
    """The path, and each collective on more than a million elements."""
    entry, found = text.index("\nENTRY"), []
    for match in _COLLECTIVE.finditer(text):
        # An asynchronous collective has a computation of its own, as a loop's body does.
        computation = text[: match.start()].rsplit("\n}", 1)[-1].lstrip()
        is_nested = match.start() < entry and not re.match(r"%?(async|wrapped)", computation)
        if largest(match[1]) > 10**6:
            found.append(match[2] + " in a loop or branch" * is_nested)
    return ", ".join(["kernel" if 'target="mosaic_gpu' in text else "XLA", *sorted(set(found))])


def mebibytes(loss: Callable, layouts: tuple, devices: list) -> tuple[int, int]:
    """What each device holds, and what it sends round a ring, in a float32 step of descent."""

    def descend(features: jax.Array, kernel: jax.Array, labels: jax.Array) -> tuple:
        gradients = jax.grad(loss, (0, 1))(features, kernel, labels)
        return features - gradients[0], kernel - gradients[1]

    step = compiled(descend, SPLIT_HEAD, (*layouts, layouts[0]), "auto axes", devices)
    moves = _COLLECTIVE.findall(step.as_text())
    sent = sum(4 * largest(types) * (1 + (kind == "all-reduce")) for types, kind in moves) * 7 // 8
    return step.memory_analysis().temp_size_in_bytes >> 20, sent >> 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=report.RESULTS, help="where the table goes")
    arguments = parser.parse_args()
    devices = absent_gpus.devices(8)

    rows = []
    for name, (loss, specs, layouts, manual) in STEPS.items():
        cells = [
            ""
            if manual is None and mode == "shard_map"
            else describe(
                compiled_text(
                    partial(loss, **manual) if mode == "shard_map" else loss,
                    specs,
                    layouts,
                    mode,
                    devices,
                )
            )
            for mode in MODES
        ]
        rows.append([name, *cells])
    typed = jax.sharding.explicit_axes(_softmax, in_sharding=(ROWS, ROWS))
    rows.append(
        [
            "softmax in `explicit_axes`",
            "",
            "",
            describe(compiled_text(typed, _SOFTMAX_INPUTS, (ROWS, ROWS), MODES[2], devices)),
        ]
    )
    alone = describe(compiled_text(_softmax, _SOFTMAX_INPUTS, (P(), P()), MODES[2], devices[:1]))
    rows.append(["softmax on one of the eight", "", "", alone])
    table = report.table(["loss", *MODES], rows)
    losses = layer_jobs.language_model, jax_peers.head
    costs = {
        k: [mebibytes(loss, layouts, devices) for loss in losses] for k, layouts in SPLITS.items()
    }
    header = ["matrix split", "temporaries", "unfused Optax's", "sent", "unfused Optax's"]
    cells = [
        [k, *(str(n) for pair in zip(*both, strict=True) for n in pair)]
        for k, both in costs.items()
    ]
    text = (
        f"Compiled for 8 H100s with jax {jax.__version__}.\n\n{table}\n"
        "MiB on each device under auto axes, for a step of descent on a float32 head of "
        f"8192×2048×128256:\n\n{report.table(header, cells)}"
    )
    report.publish(text, "eight-gpus", arguments.out)
    for name, *cells in rows:
        expected = cells[:2] if name in ("sigmoid", "softmax") else cells
        is_repeated = name.startswith("head") and "classes" not in name and "loop" in "".join(cells)
        if any(cell.startswith("XLA") for cell in expected) or is_repeated:
            raise SystemExit(f"{name} lost its kernel, or moves a large array for each block.")
    for name, ((held, sent), (held_unfused, sent_unfused)) in costs.items():
        if held >= held_unfused or sent > 2 * sent_unfused:
            raise SystemExit(f"A head that is split {name} holds or sends too much.")


if __name__ == "__main__":
    main()
