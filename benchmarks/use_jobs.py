"""A head as people use it: with terms that they average, policy gradients, and stored labels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxloss
from benchmarks import jax_peers
from benchmarks.inputs import BONUS, CAP, SEQUENCE, SMOOTHING, TOP, Input, head
from benchmarks.job import Job, size
from benchmarks.layer_jobs import distillation, language_model
from jaxloss import LinearLogits

SHAPES = [(8192, 1024, 151936), (4096, 2560, 128256), (12288, 1536, 65536)]
LONG, RANK = (32768, 1024, 151936), 16

_integer = partial(jaxloss.softmax_cross_entropy_with_integer_labels, ignore_index=-100)
_job = partial(Job, moving=2, memory_bound=False, is_hot=True)


def _advantages(labels: Array) -> Array:
    """One for each sequence."""
    return 0.5 + jnp.sin(jnp.arange(len(labels)) // SEQUENCE * 1.0)


def _clipped(log_prob: Array, advantage: Array) -> Array:
    """GRPO on the policy's own samples."""
    ratio = jnp.exp(log_prob - jax.lax.stop_gradient(log_prob))
    return -jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)


def _with_bonus(stats: dict[str, Array], advantage: Array) -> Array:
    return _clipped(stats["log_prob"], advantage) - BONUS * stats["entropy"]


def mean_of_terms(h: Array, w: Array, y: Array, **options: Any) -> Array:
    return _integer(LinearLogits(h, w), y, **options).mean()


def policy(h: Array, w: Array, y: Array, **options: Any) -> Array:
    return _clipped(-_integer(LinearLogits(h, w), y, **options), _advantages(y)).mean()


def bonus(h: Array, w: Array, y: Array, **options: Any) -> Array:
    _, stats = _integer(LinearLogits(h, w), y, statistics=("log_prob", "entropy"), **options)
    return _with_bonus(stats, _advantages(y)).mean()


def token_loss(h: Array, w: Array, y: Array, **options: Any) -> Array:
    options |= {"statistics": ("log_prob", "entropy"), "ignore_index": -100, "reduction": "mean"}
    return jaxloss.token_loss(_with_bonus, LinearLogits(h, w), y, _advantages(y), **options)[0]


def _top(w: Array, y: Array) -> Array:
    return (y[:, None] + 97 * jnp.arange(TOP)) % w.shape[1]


def top_k(h: Array, w: Array, y: Array, **options: Any) -> Array:
    labels = jaxloss.SparseLabels(_top(w, y), jnp.full((len(y), TOP), 1 / TOP))
    return jaxloss.softmax_cross_entropy(LinearLogits(h, w), labels, reduction="mean", **options)


def _optax_policy(h: Array, w: Array, y: Array) -> Array:
    return _clipped(-jax_peers.integer(h @ w, y), _advantages(y)).mean()


def _optax_bonus(h: Array, w: Array, y: Array) -> Array:
    z = (h @ w).astype(jnp.float32)
    entropy = -(jax.nn.softmax(z) * jax.nn.log_softmax(z)).sum(-1)
    stats = {"log_prob": -jax_peers.integer(z, jnp.maximum(y, 0)), "entropy": entropy}
    return _with_bonus(stats, _advantages(y)).mean(where=y >= 0)


def _optax_smoothed(h: Array, w: Array, y: Array) -> Array:
    z = CAP * jnp.tanh((h @ w).astype(jnp.float32) / CAP)
    uniform = -jax.nn.log_softmax(z).mean(-1)
    return ((1 - SMOOTHING) * jax_peers.integer(z, y) + SMOOTHING * uniform).mean()


def _optax_top_k(h: Array, w: Array, y: Array) -> Array:
    return jax_peers.sparse(h @ w, _top(w, y), jnp.float32(1 / TOP)).mean()


def labels_and_teacher(h: Array, w: Array, g: Array, v: Array, y: Array, **options: Any) -> Array:
    sides = LinearLogits(h, w), LinearLogits(g, v)
    return jaxloss.distillation_loss(*sides, y, temperature=2.0, reduction="mean", **options)


def _in_two_calls(h: Array, w: Array, g: Array, v: Array, y: Array) -> Array:
    soft = distillation(h, w, g, v, temperature=2.0, weights=2.0)
    return soft + language_model(h, w, y, weights=0.5)


def _optax_labels_and_teacher(h: Array, w: Array, g: Array, v: Array, y: Array) -> Array:
    z = h @ w
    return (2 * jax_peers.distillation(z, g @ v) + jax_peers.integer(z, y) / 2).mean()


smoothed = partial(language_model, softcap=CAP, label_smoothing=SMOOTHING)
# A job's name, our function, Optax's, and PyTorch's name for it.
USES = [
    (".mean()", mean_of_terms, jax_peers.head, None),
    ("GRPO", policy, _optax_policy, "policy"),
    ("GRPO, frozen", policy, _optax_policy, "policy"),
    ("GRPO and entropy", bonus, _optax_bonus, "policy_and_entropy"),
    ("smoothing and cap", smoothed, _optax_smoothed, "smoothed_head"),
    (f"top-{TOP} labels", top_k, _optax_top_k, "top_k_head"),
]


def _uses(shape: tuple[int, int, int], note: str = "", **options: Any) -> list[Job]:
    return [
        _job(
            f"{size(*shape)}, {name}{note}",
            head(*shape),
            partial(ours, **options),
            optax,
            torch if shape == SHAPES[0] and not options else None,
            moving=1 if "frozen" in name else 2,
        )
        for name, ours, optax, torch in USES
    ]


def _capped(h: Array, w: Array) -> Array:
    return CAP * jnp.tanh((h @ w).astype(jnp.float32) / CAP)


def _of_a_model(model: Callable, name: str, *arrays: Input, moving: int = 2) -> Job:
    """Both libraries get the same `model`, which gives the logits of `arrays`."""

    def ours(*arrays: Array) -> Array:
        logits = jaxloss.lazy_logits(model)(*arrays[:-1])
        return _integer(logits, arrays[-1] % logits.shape[-1], reduction="mean")

    def optax(*arrays: Array) -> Array:
        logits = model(*arrays[:-1])
        return jax_peers.integer(logits, arrays[-1] % logits.shape[-1]).mean()

    inputs = *arrays, head(*SHAPES[0])[2]
    return _job(f"{size(*SHAPES[0])}, lazy, {name}", inputs, ours, optax, moving=moving)


def _models() -> list[Job]:
    (tokens, depth, classes), (features, kernel, _) = SHAPES[0], head(*SHAPES[0])
    adapter = head(tokens, depth, RANK)[1], head(tokens, RANK, classes)[1]
    quantised = (
        Input("quantised", kernel.shape, jnp.int8),
        Input("uniform", (classes,), jnp.bfloat16),
    )
    return [
        _job(f"{size(*SHAPES[0])}, by hand", head(*SHAPES[0]), language_model, None),
        _of_a_model(jnp.matmul, "plain", features, kernel),
        _job(
            f"{size(*SHAPES[0])}, by hand, cap",
            head(*SHAPES[0]),
            partial(language_model, softcap=CAP),
            None,
        ),
        _of_a_model(_capped, "cap", features, kernel),
        _of_a_model(lambda h, w: (h @ w)[:, :151665], "151665 of the classes", features, kernel),
        _of_a_model(
            lambda h, w, t: h @ w / (t + 0.5),
            "a temperature for each token",
            features,
            kernel,
            Input("uniform", (tokens, 1), jnp.float32),
        ),
        _of_a_model(jnp.matmul, "frozen", features, kernel, moving=1),
        _of_a_model(
            lambda h, a, b, w: h @ w + h @ a @ b / 4,
            f"frozen, adapter of rank {RANK}",
            features,
            *adapter,
            kernel,
            moving=3,
        ),
        _of_a_model(
            lambda h, q, s: h @ (q.astype(s.dtype) * (s / 512)),
            "frozen, int8",
            features,
            *quantised,
            moving=1,
        ),
    ]


def gpu_jobs() -> list[Job]:
    tokens, depth, classes = SHAPES[0]
    features, kernel, labels = head(*SHAPES[0])
    two_heads = features, kernel, *head(tokens, 2 * depth, classes)[:2], labels
    objective, taught = (token_loss, _optax_bonus, "policy_and_entropy"), _optax_labels_and_teacher
    return [
        *(job for shape in SHAPES for job in _uses(shape)),
        *_uses(SHAPES[0], ", 3 GiB", memory_limit=3 * 2**30),
        _job(f"{size(*LONG)}, mean", head(*LONG), language_model, None),
        _job(f"{size(*LONG)}, token_loss", head(*LONG), *objective),
        _job(f"{size(*LONG)}, token_loss, 60% masked", head(*LONG, masked=0.6), *objective),
        _job(f"{size(*SHAPES[0])}, distillation_loss", two_heads, labels_and_teacher, taught),
        _job(f"{size(*SHAPES[0])}, the same in two calls", two_heads, _in_two_calls, taught),
        *_models(),
    ]
