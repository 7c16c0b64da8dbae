"""Random inputs, made on the device and the same for every library."""

import dataclasses
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# The options of the jobs in `use_jobs`, which every library must share.
BONUS, CAP, SEQUENCE, SMOOTHING, TOP = 0.01, 30.0, 512, 0.1, 32
MARGIN, QUERIES_AT_ONCE = 2.0, 256  # And those in `retrieval_jobs`.


@dataclasses.dataclass(frozen=True)
class Input:
    """`kind` is a distribution, and `parameter` its spread, rate or number of classes."""

    kind: str
    shape: tuple[int, ...]
    dtype: Any
    parameter: float = 1.0
    # The share of indices that are -100.
    masked: float = 0.0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@partial(jax.jit, static_argnums=0)
def _draw(spec: Input, seed: int) -> Array:
    key = jax.random.key(seed)
    if spec.kind == "index":
        is_masked = jax.random.bernoulli(jax.random.fold_in(key, 1), spec.masked, spec.shape)
        return jnp.where(
            is_masked, -100, jax.random.randint(key, spec.shape, 0, int(spec.parameter))
        )
    uniform = jax.random.uniform(key, spec.shape, minval=1e-3, maxval=0.99)
    values = {
        "uniform": uniform,
        "binary": uniform < spec.parameter,
        "normal": spec.parameter * jax.random.normal(key, spec.shape),
        "quantised": 254 * uniform - 127,
        "distribution": uniform * 2 / math.prod(spec.shape[-1:]),
        "log_distribution": jnp.log(uniform * 2 / math.prod(spec.shape[-1:])),
    }
    return values[spec.kind].astype(spec.dtype)


def draw(specs: tuple[Input, ...]) -> list[Array]:
    return [_draw(spec, seed) for seed, spec in enumerate(specs)]


logits = partial(Input, "normal", parameter=3.0)
binary = partial(Input, "binary", parameter=0.1)


def indices(shape: tuple[int, ...], classes: int) -> Input:
    return Input("index", shape, jnp.int32, classes)


def layer(examples: int, depth: int, classes: int, dtype: Any) -> tuple[Input, ...]:
    """Features, a kernel matrix, and eight positives a row."""
    features = Input("normal", (examples, depth), dtype, depth**-0.5)
    return features, logits((depth, classes), dtype), indices((examples, 8), classes)


def head(
    tokens: int, depth: int, classes: int, dtype: Any = jnp.bfloat16, masked: float = 0.0
) -> tuple[Input, ...]:
    """Features, a kernel matrix, and a label for each token."""
    kernel = Input("normal", (depth, classes), dtype, 3 * depth**-0.5)
    return (
        Input("normal", (tokens, depth), dtype),
        kernel,
        Input("index", (tokens,), jnp.int32, classes, masked),
    )


def tied_head(
    tokens: int, depth: int, classes: int, dtype: Any = jnp.bfloat16
) -> tuple[Input, ...]:
    """With an embedding in place of the kernel matrix."""
    features, kernel, labels = head(tokens, depth, classes, dtype)
    return features, dataclasses.replace(kernel, shape=(classes, depth)), labels


def pairs(count: int, depth: int, dtype: Any) -> tuple[Input, ...]:
    """Two sets of embeddings, a scale and a bias."""
    embeddings = Input("normal", (count, depth), dtype, depth**-0.25)
    return embeddings, embeddings, *[Input("uniform", (), jnp.float32)] * 2
