"""`python -m jaxloss` checks the default path on this machine against XLA's, and times it."""

import importlib.util
import platform
import re
import sys
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxloss

# In norm. Each path rounds its gradients once or twice.
_TOLERANCES = {"bfloat16": 1e-2, "float32": 2e-3}
_ROW = "{:44}{:30}{:>11}{:>10}{:>10}"


class Check(NamedTuple):
    name: str
    # The loss has this name in Optax too.
    loss: str
    # The logits, or a layer's features and kernel.
    factors: tuple[Array, ...]
    labels: Array


def checks(rows: int) -> Iterator[Check]:
    """One for each family of kernels. A width that is odd takes their rarer branches."""
    rng = np.random.default_rng(0)

    def normal(shape: tuple[int, int], dtype: str, scale: float = 3.0) -> Array:
        return jnp.asarray(scale * rng.standard_normal(shape, np.float32), dtype)

    def softmax(name: str, *factors: Array) -> Check:
        labels = jnp.asarray(rng.integers(factors[-1].shape[1], size=len(factors[0])))
        return Check(name, "softmax_cross_entropy_with_integer_labels", factors, labels)

    logits = normal((rows, 16384), "bfloat16")
    yield Check("sigmoid", "sigmoid_binary_cross_entropy", (logits,), logits[::-1] > 4)
    yield softmax("softmax", normal((rows // 4, 50257), "bfloat16"))
    yield softmax("softmax", normal((rows // 16, 262144), "bfloat16"))
    yield softmax("softmax", normal((rows * 512, 21), "bfloat16"))
    for dtype in _TOLERANCES:
        yield softmax("head", normal((rows, 512), dtype), normal((512, 8 * rows), dtype, 0.04))


def _ours(check: Check, implementation: str | None, factors: tuple, labels: Array) -> Array:
    logits = jaxloss.LinearLogits(*factors) if factors[1:] else factors[0]
    loss = getattr(jaxloss, check.loss)
    return loss(logits, labels, reduction="mean", implementation=implementation)


def _optax(check: Check, factors: tuple, labels: Array) -> Array:
    logits = jnp.matmul(*factors) if factors[1:] else factors[0]
    loss = getattr(importlib.import_module("optax"), check.loss)
    return loss(logits.astype(jnp.float32), labels).mean()


def _milliseconds(step: Callable[[], Any]) -> float:
    def queued() -> None:
        jax.block_until_ready([step() for _ in range(4)])

    return 1e3 * min(timeit.repeat(queued, number=1, repeat=6)) / 4


@jax.jit
def _difference(found: Any, expected: Any) -> Array:
    def relative(found: Array, expected: Array) -> Array:
        found, expected = found.astype(jnp.float32).ravel(), expected.astype(jnp.float32).ravel()
        return jnp.linalg.norm(found - expected) / jnp.linalg.norm(expected)

    return jnp.stack(jax.tree.leaves(jax.tree.map(relative, found, expected))).max()


def passes(check: Check) -> bool:
    """Prints the check's line."""
    arrays, first = (check.factors, check.labels), check.factors[0]
    default, xla = (jax.jit(jax.value_and_grad(partial(_ours, check, k))) for k in (None, "xla"))
    compiled = default.lower(*arrays).compile()
    kernels = re.findall(r'mosaic_gpu.*?op_name="[^"]*jaxloss_(\w+)', compiled.as_text() or "")
    difference = float(_difference(compiled(*arrays), xla(*arrays)))
    time, lead = _milliseconds(partial(compiled, *arrays)), ""
    if importlib.util.find_spec("optax"):
        peer = partial(jax.jit(jax.value_and_grad(partial(_optax, check))), *arrays)
        lead = f"{_milliseconds(peer) / time:.2f}×"
    shape = "×".join(map(str, (len(first), *(factor.shape[1] for factor in check.factors))))
    path = ", ".join(sorted(set(kernels))) or "XLA"
    cells = f"{check.name} {shape} {first.dtype}", path, f"{difference:.0e}", f"{time:.2f}", lead
    agrees = difference <= _TOLERANCES[first.dtype.name]
    print(_ROW.format(*cells), "" if agrees else "MISMATCH", flush=True)
    return agrees


def main() -> None:
    device, python = jax.devices()[0], platform.python_version()
    print(f"jaxloss {jaxloss.__version__}, JAX {jax.__version__}, Python {python}")
    print(f"{device.device_kind}\n")
    print(_ROW.format("value and gradient", "path", "off XLA by", "ms", "vs Optax"))
    if not all(list(map(passes, checks(256 if device.platform == "cpu" else 4096)))):
        sys.exit('The default disagrees with XLA here. Pass implementation="xla", and report this.')


if __name__ == "__main__":
    main()
