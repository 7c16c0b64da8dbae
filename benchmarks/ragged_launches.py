"""Launches every kernel once on ragged shapes, for `compute-sanitizer` to watch."""

import argparse
import contextlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxloss
from benchmarks import absent_gpus
from benchmarks.dense_jobs import with_positives
from benchmarks.layer_jobs import distillation, linear
from jaxloss._backends import hardware


def launch(names: list[str], has_wgmma: bool) -> None:
    rng = np.random.default_rng(0)

    def floats(*shape: int) -> np.ndarray:
        return rng.random(shape).astype(jnp.bfloat16)

    def last_classes(rows: int, classes: int) -> np.ndarray:
        return np.tile(np.int32([classes - 1, 0, -1]), (rows, 1))

    sigmoid = jaxloss.sigmoid_binary_cross_entropy
    integer = jaxloss.softmax_cross_entropy_with_integer_labels

    def head(
        features: np.ndarray, kernel: np.ndarray, labels: np.ndarray, **options: str
    ) -> jax.Array:
        return integer(jaxloss.LinearLogits(features, kernel), labels, ignore_index=-1, **options)

    def entropy(
        features: np.ndarray, kernel: np.ndarray, labels: np.ndarray, **options: str
    ) -> jax.Array:
        logits = jaxloss.LinearLogits(features, kernel, softcap=30.0)
        more = {"statistics": ("entropy",), "ignore_index": -1} | options
        return jaxloss.token_loss(lambda stats: stats["entropy"], logits, labels, **more)[0]

    def adapted(
        h: np.ndarray, a: np.ndarray, b: np.ndarray, y: np.ndarray, **options: str
    ) -> jax.Array:
        base = jaxloss.LinearLogits(h, np.ones((300, 333), np.int8), scale=floats(333) / 300)
        return integer(base + jaxloss.LinearLogits(a, b), y, ignore_index=-1, **options)

    def tied(
        features: np.ndarray, embedding: np.ndarray, *more: np.ndarray, **options: str
    ) -> jax.Array:
        return entropy(features, embedding.T, *more, **options)

    def retrieval(h: np.ndarray, w: np.ndarray, y: np.ndarray, **options: str) -> jax.Array:
        more = {"exclude": last_classes(len(h), 333), "class_ids": np.arange(333) % 300} | options
        loss, found = integer(
            jaxloss.LinearLogits(h, w), y, ignore_index=-1, statistics=("rank",), **more
        )
        return loss + found["rank"].max()

    def top(h: np.ndarray, w: np.ndarray, **options: str) -> jax.Array:
        logits = jaxloss.LinearLogits(*jax.lax.stop_gradient((h, w)))
        more = {"exclude": last_classes(len(h), 333), "implementation": options["implementation"]}
        return jaxloss.top_k(logits, 3, **more)[0].mean()

    labels = last_classes(43, 333).ravel()
    launches = {
        "elementwise": (
            partial(sigmoid, pos_weight=floats(9001), where=floats(3, 9001) > 0.2),
            (floats(3, 9001), floats(3, 9001)),
        ),
        "elementwise, Positives": (with_positives, (floats(3, 2051), last_classes(3, 2051))),
        "rows": (
            partial(integer, class_weights=floats(1001), label_smoothing=0.1, ignore_index=-1),
            (floats(3, 1001), last_classes(1, 1001)[0]),
        ),
        "rows, two long": (jaxloss.softmax_kl_divergence, (floats(3, 50257), floats(3, 50257))),
        "rows, past a cluster": (integer, (floats(2, 1000003), np.int32([1000002, 0]))),
        "rows, two that fill an L4": (
            jaxloss.softmax_kl_divergence,
            tuple(rng.random((2, 3, 262147), np.float32)),
        ),
        "short rows": (
            partial(
                integer, class_weights=floats(10), where=floats(1031, 10) < np.linspace(0, 2, 10)
            ),
            (floats(1031, 10), np.full(1031, 9, np.int32)),
        ),
        "medium rows": (integer, (floats(131, 171), np.full(131, 170, np.int32))),
        "channels first": (
            partial(integer, axis=1),
            (floats(3, 19, 77), np.full((3, 77), 18, np.int32)),
        ),
        "sparse labels": (
            jaxloss.softmax_cross_entropy,
            (floats(3, 2051), jaxloss.SparseLabels(last_classes(3, 2051), floats(3, 3))),
        ),
        "narrow linear softmax": (
            head,
            (floats(69, 100), floats(100, 901), last_classes(23, 901).ravel()),
        ),
        "wide linear softmax": (
            head,
            (floats(129, 300), floats(300, 333), labels),
        ),
        "wide linear softmax, kernel as it lies": (
            head,
            (floats(9, 384), floats(384, 320), last_classes(3, 320).ravel()),
        ),
        "wide linear entropy under a cap": (
            entropy,
            (floats(129, 300), floats(300, 333), labels),
        ),
        "wide linear softmax in float32": (
            head,
            (np.float32(floats(129, 300)), np.float32(floats(300, 333)), labels),
        ),
        "wide linear entropy in float16, tied": (
            tied,
            (np.float16(floats(129, 250)), np.float16(floats(333, 250)), labels),
        ),
        "wide linear softmax, quantised and adapted": (
            adapted,
            (floats(129, 300), floats(129, 5), floats(5, 333), labels),
        ),
        "narrow linear retrieval": (retrieval, (floats(129, 100), floats(100, 333), labels)),
        "wide linear retrieval": (retrieval, (floats(129, 300), floats(300, 333), labels)),
        "wide linear retrieval, top k": (top, (floats(129, 100), floats(100, 333))),
        "narrow linear": (linear, (floats(70, 100), floats(100, 901), last_classes(70, 901))),
        "wide linear": (linear, (floats(130, 450), floats(450, 333), last_classes(130, 333))),
        "paired linear": (
            distillation,
            (floats(70, 100), floats(100, 333), floats(70, 200), floats(200, 333)),
        ),
    }
    # Without `wgmma`, no kernel gives the rank or the top k.
    for name in names or [name for name in launches if has_wgmma or "retrieval" not in name]:
        loss, arrays = launches[name]
        mean = partial(loss, reduction="mean", implementation="mosaic_gpu")
        moving = (0, 1) if "linear" in name or "two" in name else 0
        value, _ = jax.block_until_ready(jax.jit(jax.value_and_grad(mean, moving))(*arrays))
        print(f"{name}: {value}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the launches to run; the default is all")
    parser.add_argument("--as-gpu", choices=hardware.GENERATIONS, help="keep to this GPU's limits")
    arguments = parser.parse_args()
    name = arguments.as_gpu
    with absent_gpus.running_as(name) if name else contextlib.nullcontext():
        launch(arguments.names, hardware.GENERATIONS[name or "H100"].has_wgmma)


if __name__ == "__main__":
    main()
