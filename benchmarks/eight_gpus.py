"""Compiles sharded steps for eight H100s, and shows which keep their kernels.

No GPU is needed, only JAX's CUDA plugin and `ptxas`. Nothing is run or timed.
"""

import argparse
import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxloss
from benchmarks import h100, inputs, layer_jobs, report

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


def compiled_text(loss: Callable, specs: tuple, layouts: tuple, mode: str, devices: list) -> str:
    axis_type = AxisType.Auto if mode == "auto axes" else AxisType.Explicit
    mesh = Mesh(np.array(devices), ("x",), (axis_type,))
    moving = (0,) if len(specs) == 2 else (0, 1)
    step = jax.grad(loss, moving)
    if mode == "shard_map":
        step = jax.shard_map(step, mesh=mesh, in_specs=layouts, out_specs=layouts[: len(moving)])
    shardings = tuple(NamedSharding(mesh, layout) for layout in layouts)
    types = [
        jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=s)
        for spec, s in zip(specs, shardings, strict=True)
    ]
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(step, out_shardings=shardings[: len(moving)]).trace(*types)
    return traced.lower(lowering_platforms=("cuda",)).compile().as_text()


def describe(text: str) -> str:
    """The path, and each collective on more than a million elements."""
    entry, found = text.index("\nENTRY"), []
    pattern = (
        r"= (.*?) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
    )
    for match in re.finditer(pattern, text):
        sizes = [
            math.prod(map(int, shape.split(","))) for shape in re.findall(r"\[([\d,]+)]", match[1])
        ]
        # An asynchronous collective has a computation of its own, as a loop's body does.
        computation = text[: match.start()].rsplit("\n}", 1)[-1].lstrip()
        in_a_loop = match.start() < entry and not re.match(r"%?(async|wrapped)", computation)
        if max(sizes, default=0) > 10**6:
            found.append(match[2] + " in a loop" * in_a_loop)
    return ", ".join(["kernel" if 'target="mosaic_gpu' in text else "XLA", *sorted(set(found))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=report.RESULTS, help="where the table goes")
    arguments = parser.parse_args()
    devices = h100.devices(8)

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
    text = f"Compiled for 8 H100s with jax {jax.__version__}.\n\n{table}"
    report.publish(text, "eight-gpus", arguments.out)
    for name, *cells in rows:
        expected = cells[:2] if name in ("sigmoid", "softmax") else cells
        is_repeated = name.startswith("head") and "classes" not in name and "loop" in "".join(cells)
        if any(cell.startswith("XLA") for cell in expected) or is_repeated:
            raise SystemExit(f"{name} lost its kernel, or moves a large array for each block.")


if __name__ == "__main__":
    main()
