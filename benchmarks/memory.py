"""Checks that last layers keep their memory bound on an H100: `python -m benchmarks.memory`.

The compiler gives the figures, so no GPU is needed.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import absent_gpus, dtype_jobs, inputs, layer_jobs, use_jobs
from benchmarks.job import size

MIB = 2**20
BLOCK_BYTES, COPIES_OF_FEATURES = 1280 * MIB, 4
PATHS = None, "xla"
SHAPES = [(16384, 768, 50257), (8192, 4096, 128256), (8192, 128, 500000), (8192, 1024, 1310720)]


# name: (the loss, its inputs for a shape)
STEPS: dict[str, tuple[Callable, Callable]] = {
    "head": (layer_jobs.language_model, inputs.head),
    "tied": (layer_jobs.tied, inputs.tied_head),
    # In the first, the gradients need not wait for the value. In the second they must.
    "mean of the terms": (use_jobs.mean_of_terms, inputs.head),
    "policy and entropy": (use_jobs.bonus, inputs.head),
    "capped and smoothed": (use_jobs.smoothed, inputs.head),
    "sigmoid": (layer_jobs.linear, partial(inputs.layer, dtype=jnp.bfloat16)),
}


def cases(is_sampled: bool) -> Iterator[tuple[tuple[int, int, int], str, str, str | None]]:
    """A sample takes one path or none in turn, along the diagonals of the shapes and the steps."""
    for (row, shape), (column, name) in itertools.product(enumerate(SHAPES), enumerate(STEPS)):
        for path in PATHS[(row + column) % 3 :][:1] if is_sampled else PATHS:
            yield shape, name, "bfloat16", path
    yield from itertools.product(SHAPES[1:2], ["head"], ["float32", "mixed", "float16"], PATHS)
    yield from itertools.product(SHAPES[1:2], ["tied"], ["float32"], PATHS)


def temporary_bytes(loss: Callable, specs: tuple, device: Any) -> int:
    sharding = jax.sharding.SingleDeviceSharding(device)
    types = [jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=sharding) for spec in specs]
    traced = jax.jit(jax.value_and_grad(loss, (0, 1))).trace(*types)
    return traced.lower(lowering_platforms=("cuda",)).compile().memory_analysis().temp_size_in_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", action="store_true", help="check fewer than half of the cases")
    is_sampled, (device,), too_large = parser.parse_args().sample, absent_gpus.devices(1), []
    for shape, name, precision, path in cases(is_sampled):
        (examples, depth, classes), (loss, specs) = shape, STEPS[name]
        arrays = dtype_jobs.in_precision(precision, specs(*shape))
        used = temporary_bytes(partial(loss, implementation=path), arrays, device)
        bound = BLOCK_BYTES + 4 * depth * (classes + COPIES_OF_FEATURES * examples)
        line = f"{name} {size(*shape)} {precision}, {path or 'default'}"
        line += f": {used // MIB} of {bound // MIB} MiB"
        print(line, flush=True)
        too_large += [line] * (used > bound)
    if too_large:
        raise SystemExit("\n".join(["Over the bound:", *too_large]))


if __name__ == "__main__":
    main()
