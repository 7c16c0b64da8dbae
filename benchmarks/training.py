"""Times whole Flax training steps with jaxloss and with Optax: `python -m benchmarks.training`."""

import argparse
import dataclasses
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxloss
from benchmarks import inputs, jax_peers, report, timing
from benchmarks.inputs import Input

BF16 = jnp.bfloat16
VOCABULARY, WIDTH, LENGTH = 262144, 640, 512
OPTIMIZER = optax.adamw(1e-4)
_integer = partial(jaxloss.softmax_cross_entropy_with_integer_labels, reduction="mean")


class Transformer(nn.Module):
    """Four causal blocks. It gives the features and the tied head's kernel."""

    @nn.compact
    def __call__(self, tokens: Array) -> tuple[Array, Array]:
        embed, dense, norm = (
            nn.Embed(VOCABULARY, WIDTH),
            partial(nn.Dense, dtype=BF16),
            partial(nn.RMSNorm, dtype=BF16),
        )
        x, mask = embed(tokens).astype(BF16), nn.make_causal_mask(tokens, dtype=bool)
        for _ in range(4):
            x += nn.SelfAttention(5, dtype=BF16)(norm()(x), mask)
            x += dense(WIDTH)(nn.gelu(dense(4 * WIDTH)(norm()(x))))
        return norm()(x), embed.embedding.astype(BF16).T


def _layers(layer: Callable, widths: list[int]) -> nn.Module:
    *hidden, last = (layer(width, dtype=BF16) for width in widths)
    return nn.Sequential([part for each in hidden for part in (each, nn.relu)] + [last])


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    model: nn.Module
    # Given the batch size.
    inputs: Callable[[int], tuple[Input, Input]]
    batch: int
    ours: Callable[[Any, Array], Array]
    optax: Callable[[Any, Array], Array]


LANGUAGE_MODEL = "transformer of 4 × 640, 262144 words, 16 × 512 tokens"
_conv = partial(nn.Conv, kernel_size=(3, 3))
TASKS = {
    LANGUAGE_MODEL: Task(
        Transformer(),
        lambda batch: (inputs.indices((batch, LENGTH), VOCABULARY),) * 2,
        16,
        lambda layer, y: _integer(jaxloss.LinearLogits(*layer), y),
        lambda layer, y: jax_peers.integer(layer[0] @ layer[1], y).mean(),
    ),
    "classifier of 2 × 1024, 21843 classes, 8192 examples": Task(
        _layers(nn.Dense, [1024, 1024, 21843]),
        lambda batch: (Input("normal", (batch, 1024), BF16), inputs.indices((batch,), 21843)),
        8192,
        _integer,
        lambda x, y: jax_peers.integer(x, y).mean(),
    ),
    "segmentation head of 2 × 64, 150 classes, 8 × 512 × 512 pixels": Task(
        _layers(_conv, [64, 64, 150]),
        lambda batch: (
            Input("normal", (batch, 512, 512, 64), BF16),
            inputs.indices((batch, 512, 512), 150),
        ),
        8,
        _integer,
        lambda x, y: jax_peers.integer(x, y).mean(),
    ),
    "detection head of 4 × 256, 9 × 80 classes, focal, 16 × 100 × 100 cells": Task(
        _layers(_conv, [256] * 4 + [720]),
        lambda batch: (
            Input("normal", (batch, 100, 100, 256), BF16),
            inputs.binary((batch, 100, 100, 720), bool),
        ),
        16,
        partial(jaxloss.sigmoid_focal_loss, alpha=0.25, reduction="mean"),
        lambda x, y: jax_peers.focal(x, y).mean(),
    ),
}


@partial(jax.jit, static_argnums=0)
def start(task: Task, x: Array) -> tuple:
    params = task.model.init(jax.random.key(0), x)
    return params, OPTIMIZER.init(params)


def compiled(task: Task, loss: Callable, batch: int, **options: Any) -> Any:
    def step(state: tuple, x: Array, y: Array) -> tuple[tuple, Array]:
        params, moments = state
        value, gradients = jax.value_and_grad(lambda p: loss(task.model.apply(p, x), y))(params)
        updates, moments = OPTIMIZER.update(gradients, moments, params)
        return (optax.apply_updates(params, updates), moments), value

    types = [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in task.inputs(batch)]
    state = jax.eval_shape(partial(start, task), types[0])
    return jax.jit(step, donate_argnums=0).lower(state, *types).compile(options)


def peak_bytes(step: Any) -> int:
    memory = step.memory_analysis()
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes


def stepper(task: Task, step: Any, batch: int) -> Callable[[], Array]:
    arrays = inputs.draw(task.inputs(batch))
    state = start(task, arrays[0][:1])

    def call() -> Array:
        nonlocal state
        state, value = step(state, *arrays)
        return value

    return call


def largest_batch(task: Task, loss: Callable, limit: float) -> tuple[int, Any]:
    """Extrapolates the compiled step's memory, and corrects that until it is within `limit`."""
    # Tuning matmuls of this size would take minutes. Near the limit, XLA would start to
    # recompute activations, which works for some sizes and not for others.
    options = {"xla_gpu_autotune_level": 0, "xla_disable_hlo_passes": "rematerialization"}
    untuned = partial(compiled, task, loss, **options)
    sizes = {batch: peak_bytes(untuned(batch)) for batch in (2 * task.batch, 4 * task.batch)}
    while True:
        (small, low), (large, high) = list(sizes.items())[-2:]
        batch = int(large + (limit - high) * (large - small) / (high - low))
        batch = min([batch, *(n - 1 for n, used in sizes.items() if used > limit)])
        step = untuned(batch)
        sizes[batch] = peak_bytes(step)
        if sizes[batch] <= limit:
            return batch, step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=report.RESULTS, help="where the table goes")
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")

    limit, model = 0.97 * jax.devices()[0].memory_stats()["bytes_limit"], TASKS[LANGUAGE_MODEL]
    with ThreadPoolExecutor(10) as pool:
        searches = [pool.submit(largest_batch, model, f, limit) for f in (model.ours, model.optax)]
        futures = {
            k: [pool.submit(compiled, t, loss, t.batch) for loss in (t.ours, t.optax)]
            for k, t in TASKS.items()
        }
    steps = {name: [future.result() for future in pair] for name, pair in futures.items()}
    rows = []
    for name, task in TASKS.items():
        calls = {i: stepper(task, step, task.batch) for i, step in enumerate(steps[name])}
        first = [float(call()) for call in calls.values()]
        if abs(first[0] / first[1] - 1) > 1e-2:
            raise SystemExit(f"{name}: the losses disagree: {first}")
        ours, theirs = timing.microseconds(calls, jax.block_until_ready, round_seconds=0.1).values()
        memory = [f"{peak_bytes(step) / 2**30:.1f}" for step in steps[name]]
        rows.append(
            [name, f"{theirs / ours:.2f}×", f"{ours / 1e3:.1f}", f"{theirs / 1e3:.1f}", *memory]
        )
        print(rows[-1], flush=True)
    del calls

    largest = [search.result() for search in searches]
    for batch, step in largest:
        stepper(model, step, batch)().block_until_ready()
        print(f"ran {batch} sequences in {peak_bytes(step) / 2**30:.1f} GiB", flush=True)
    header = ["step", "gain", "jaxloss, ms", "Optax, ms", "jaxloss, GiB", "Optax, GiB"]
    text = (
        f"{report.machine('flax')}\n\n{report.table(header, rows)}\n"
        f"In {limit / 2**30:.0f} GiB, the transformer ran a batch of {largest[0][0]} sequences "
        f"with jaxloss, and {largest[1][0]} with Optax.\n"
    )
    report.publish(text, "training-gpu", arguments.out)


if __name__ == "__main__":
    main()
