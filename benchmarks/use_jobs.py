"""A head as people use it: with terms that they average, policy gradients, and stored labels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxloss
from benchmarks import jax_peers
from benchmarks.inputs import head
from benchmarks.job import Job, size
from benchmarks.layer_jobs import language_model
from jaxloss import LinearLogits

SHAPES = [(8192, 1024, 151936), (4096, 2560, 128256), (12288, 1536, 65536)]
LONG = (32768, 1024, 151936)
BONUS, CAP, SMOOTHING, TOP = 0.01, 30.0, 0.1, 32

_integer = partial(jaxloss.softmax_cross_entropy_with_integer_labels, ignore_index=-100)
_job = partial(Job, moving=2, memory_bound=False, is_hot=True)


def _old_and_advantage(labels: Array) -> tuple[Array, Array]:
    """Stand-ins that need no inputs of their own. Some of the ratios are clipped."""
    return -16 + 3 * jnp.cos(labels.astype(jnp.float32)), 0.5 + jnp.sin(labels.astype(jnp.float32))


def _clipped(log_prob: Array, old: Array, advantage: Array) -> Array:
    ratio = jnp.exp((log_prob - old) / 20)
    return -jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)


def _with_bonus(stats: dict[str, Array], old: Array, advantage: Array) -> Array:
    return _clipped(stats["log_prob"], old, advantage) - BONUS * stats["entropy"]


def mean_of_terms(h: Array, w: Array, y: Array, **options: Any) -> Array:
    return _integer(LinearLogits(h, w), y, **options).mean()


def policy(h: Array, w: Array, y: Array, **options: Any) -> Array:
    return _clipped(-_integer(LinearLogits(h, w), y, **options), *_old_and_advantage(y)).mean()


def bonus(h: Array, w: Array, y: Array, **options: Any) -> Array:
    _, stats = _integer(LinearLogits(h, w), y, statistics=("log_prob", "entropy"), **options)
    return _with_bonus(stats, *_old_and_advantage(y)).mean()


def token_loss(h: Array, w: Array, y: Array, **options: Any) -> Array:
    options |= {"statistics": ("log_prob", "entropy"), "ignore_index": -100, "reduction": "mean"}
    return jaxloss.token_loss(
        _with_bonus, LinearLogits(h, w), y, *_old_and_advantage(y), **options
    )[0]


def _top(w: Array, y: Array) -> Array:
    return (y[:, None] + 97 * jnp.arange(TOP)) % w.shape[1]


def top_k(h: Array, w: Array, y: Array, **options: Any) -> Array:
    labels = jaxloss.SparseLabels(_top(w, y), jnp.full((len(y), TOP), 1 / TOP))
    return jaxloss.softmax_cross_entropy(LinearLogits(h, w), labels, reduction="mean", **options)


def _optax_policy(h: Array, w: Array, y: Array) -> Array:
    return _clipped(-jax_peers.integer(h @ w, y), *_old_and_advantage(y)).mean()


def _optax_bonus(h: Array, w: Array, y: Array) -> Array:
    z = (h @ w).astype(jnp.float32)
    entropy = -(jax.nn.softmax(z) * jax.nn.log_softmax(z)).sum(-1)
    stats = {"log_prob": -jax_peers.integer(z, jnp.maximum(y, 0)), "entropy": entropy}
    return _with_bonus(stats, *_old_and_advantage(y)).mean(where=y >= 0)


def _optax_smoothed(h: Array, w: Array, y: Array) -> Array:
    z = CAP * jnp.tanh((h @ w).astype(jnp.float32) / CAP)
    uniform = -jax.nn.log_softmax(z).mean(-1)
    return ((1 - SMOOTHING) * jax_peers.integer(z, y) + SMOOTHING * uniform).mean()


def _optax_top_k(h: Array, w: Array, y: Array) -> Array:
    return jax_peers.sparse(h @ w, _top(w, y), jnp.float32(1 / TOP)).mean()


smoothed = partial(language_model, softcap=CAP, label_smoothing=SMOOTHING)
# name: (ours, Optax's, how many of the features and the kernel get a gradient)
USES: dict[str, tuple[Callable, Callable, int]] = {
    ".mean()": (mean_of_terms, jax_peers.head, 2),
    "policy": (policy, _optax_policy, 2),
    "policy, frozen": (policy, _optax_policy, 1),
    "policy and entropy": (bonus, _optax_bonus, 2),
    "smoothing and cap": (smoothed, _optax_smoothed, 2),
    f"top-{TOP} labels": (top_k, _optax_top_k, 2),
}


def gpu_jobs() -> list[Job]:
    jobs = [
        _job(f"{size(*shape)}, {name}", head(*shape), ours, optax, moving=moving)
        for shape in SHAPES
        for name, (ours, optax, moving) in USES.items()
    ]
    for name, (ours, optax, moving) in USES.items():
        roomy, title = partial(ours, memory_limit=3 * 2**30), f"{size(*SHAPES[0])}, {name}, 3 GiB"
        jobs.append(_job(title, head(*SHAPES[0]), roomy, optax, moving=moving))
    objective = token_loss, _optax_bonus, "policy_and_entropy"
    return [
        *jobs,
        _job(f"{size(*LONG)}, mean", head(*LONG), language_model, None),
        _job(f"{size(*LONG)}, token_loss", head(*LONG), *objective),
        _job(f"{size(*LONG)}, token_loss, 60% masked", head(*LONG, masked=0.6), *objective),
    ]
