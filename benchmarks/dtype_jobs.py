"""Last layers in Flax's other precisions, and with few tokens."""

import dataclasses
import itertools
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from benchmarks import jax_peers, layer_jobs, use_jobs
from benchmarks.inputs import Input, head, layer, pairs, tied_head
from benchmarks.job import Job, mean_of, size

LOSS_SCALE = 1024.0
# The dtypes of the features and of the kernel.
PRECISIONS = {
    "float32": (jnp.float32, jnp.float32),
    "mixed": (jnp.bfloat16, jnp.float32),
    "float16": (jnp.float16, jnp.float16),
    "bfloat16": (jnp.bfloat16, jnp.bfloat16),
}
MEAN = "mean", layer_jobs.language_model, jax_peers.head, "head"
TIED = "tied", layer_jobs.tied, lambda h, e, y: jax_peers.head(h, e.T, y), None

_job = partial(Job, moving=2, memory_bound=False, is_hot=True)


def in_precision(precision: str, inputs: tuple[Input, ...]) -> tuple[Input, ...]:
    factors = zip(inputs, PRECISIONS[precision], strict=False)
    return *(dataclasses.replace(spec, dtype=dtype) for spec, dtype in factors), *inputs[2:]


def _head(shape: tuple[int, int, int], precision: str, use: tuple = MEAN, **traits: Any) -> Job:
    name, ours, optax, torch = use
    scale = LOSS_SCALE if precision == "float16" else 1.0

    def scaled(loss: Callable, *arrays: Array, **options: Any) -> Array:
        return scale * loss(*arrays, **options)

    def as_flax(features: Array, kernel: Array, labels: Array) -> Array:
        return optax(features, kernel.astype(features.dtype), labels)

    return _job(
        f"{size(*shape)} {precision}, {name}",
        in_precision(precision, (tied_head if use is TIED else head)(*shape)),
        partial(scaled, ours),
        partial(scaled, as_flax),
        torch if precision == "float32" and use is MEAN else None,
        moving=1 if "frozen" in name else 2,
        **traits,
    )


def gpu_jobs() -> list[Job]:
    sigmoid, embeddings = (4096, 768, 131072), pairs(16384, 768, jnp.float32)
    return [
        *(
            _head(shape, precision, also_xla=True)
            for precision, shape in itertools.product(PRECISIONS, use_jobs.SHAPES[:2])
        ),
        _head((16384, 256, 16384), "float32"),
        _head(use_jobs.SHAPES[1], "float32", TIED, also_xla=True),
        _job(
            f"sigmoid {size(*sigmoid)} float32",
            layer(*sigmoid, jnp.float32),
            layer_jobs.linear,
            mean_of(jax_peers.linear),
        ),
        _job("CLIP 16384 pairs × 768 float32", embeddings[:3], layer_jobs.clip, jax_peers.clip),
    ]


def few_token_jobs() -> list[Job]:
    """Each use in each precision, at a size that is drawn at random."""
    choose = random.Random(0).choice
    sizes = (64, 128, 200, 384, 512, 1024), (1024, 1536, 2048, 4096), (32000, 50257, 128256)
    return [
        dataclasses.replace(_head(tuple(map(choose, sizes)), precision, use), torch=None)
        for use, precision in itertools.product([MEAN, TIED, *use_jobs.USES], PRECISIONS)
    ]
