"""Training and evaluating a retrieval model on a large catalogue."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxloss
from benchmarks import layer_jobs
from benchmarks.inputs import MARGIN, QUERIES_AT_ONCE, Input, head, indices, pairs
from benchmarks.job import Job, size
from jaxloss import LinearLogits

SEEN = 64

_job = partial(Job, moving=2, memory_bound=False, is_hot=True)
_integer = jaxloss.softmax_cross_entropy_with_integer_labels


def filtered(h: Array, w: Array, y: Array, seen: Array, ids: Array, **options: Any) -> Array:
    options |= {"exclude": seen, "class_ids": ids, "margin": MARGIN, "reduction": "mean"}
    return _integer(LinearLogits(h, w), y, **options)


def _optax_filtered(h: Array, w: Array, y: Array, seen: Array, ids: Array) -> Array:
    z, is_label = (h @ w).astype(jnp.float32), jnp.arange(w.shape[1]) == y[:, None]
    is_seen = jnp.put_along_axis(jnp.zeros(z.shape, bool), seen, True, -1, inplace=False)
    others = jnp.where(is_seen | (ids == ids[y][:, None]), -jnp.inf, z)
    z = jnp.where(is_label, z - MARGIN, others)
    return optax.softmax_cross_entropy_with_integer_labels(z, y).mean()


def rank(h: Array, w: Array, y: Array) -> Array:
    return _integer(LinearLogits(h, w), y, statistics=("rank",))[1]["rank"]


def top_k(k: int, h: Array, w: Array, _: Array) -> Array:
    return jaxloss.top_k(LinearLogits(h, w), k)[0]


def _in_blocks(of_scores: Callable, h: Array, w: Array, y: Array) -> Array:
    def block(arrays: tuple[Array, Array]) -> Array:
        return of_scores(jnp.dot(arrays[0], w, preferred_element_type=jnp.float32), arrays[1])

    cut = (x.reshape(-1, min(QUERIES_AT_ONCE, len(x)), *x.shape[1:]) for x in (h, y))
    return jax.lax.map(block, tuple(cut))


def _plain_rank(scores: Array, labels: Array) -> Array:
    return (scores >= jnp.take_along_axis(scores, labels[:, None], 1)).sum(1) - 1


def _plain_top_k(k: int, scores: Array, _: Array) -> Array:
    return jax.lax.top_k(scores, k)[0]


def _jobs(training: tuple, serving: tuple, dtype: Any, **traits: Any) -> list[Job]:
    (queries, _, items), kind = training, jnp.dtype(dtype).name
    batch, catalogue = head(*training, dtype), head(*serving, dtype)
    # With twenty times as many ids as items, one item in twenty has a duplicate.
    lists = indices((queries, SEEN), items), indices((items,), 20 * items)
    job, evaluation = partial(_job, **traits), partial(_job, moving=0, **traits)
    return [
        job(f"{size(*training)} {kind}, plain", batch, layer_jobs.language_model, None),
        job(
            f"{size(*training)} {kind}, exclude, class_ids and margin",
            (*batch, *lists),
            filtered,
            _optax_filtered,
            "filtered_head",
        ),
        evaluation(f"{size(*serving)} {kind}, value", catalogue, layer_jobs.language_model, None),
        evaluation(
            f"{size(*serving)} {kind}, rank", catalogue, rank, partial(_in_blocks, _plain_rank)
        ),
        *(
            evaluation(
                f"{size(*serving)} {kind}, top {k}",
                catalogue,
                partial(top_k, k),
                partial(_in_blocks, partial(_plain_top_k, k)),
                f"top_{k}",
            )
            for k in (10, 100)
        ),
    ]


def _padded(loss: Callable, *arrays: Array) -> Array:
    return loss(*arrays[:-1], where=jnp.arange(len(arrays[0])) % 50 > 0, ids=arrays[-1])


def pair_jobs(count: int = 32768) -> list[Job]:
    embeddings, ids = (
        pairs(count, 768, jnp.bfloat16),
        Input("index", (count,), jnp.int32, 20 * count),
    )
    losses = ("SigLIP", layer_jobs.siglip, 4), ("CLIP", layer_jobs.clip, 3)
    return [
        _job(
            f"{name} {count} pairs × 768{note}",
            (*embeddings[:moving], *more),
            ours,
            None,
            moving=moving,
        )
        for name, loss, moving in losses
        for note, more, ours in [
            (", plain", (), loss),
            (", where and ids", (ids,), partial(_padded, loss)),
        ]
    ]


def gpu_jobs() -> list[Job]:
    shapes = (8192, 128, 500000), (4096, 128, 1000000)
    return [*_jobs(*shapes, jnp.bfloat16), *_jobs(*shapes, jnp.float32)]


def cpu_jobs() -> list[Job]:
    return _jobs((512, 128, 50000), (512, 128, 100000), jnp.float32, is_hot=False)
