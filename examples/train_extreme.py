"""Trains a Flax model with 100,000 labels twice: through jaxloss, and through dense Optax.

The data is synthetic. Each of many topics has a few random words and five random labels,
and a document is a noisy bag of one topic's words.
"""

import argparse
import time
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array
from tqdm import trange

import jaxloss

VOCABULARY, WORDS, POSITIVES = 4096, 8, 5
type Loss = Callable[[Array, Array, Array, Array], Array]


class Tagger(nn.Module):
    """Returns the last layer's parts unmultiplied, so that the loss can fuse it."""

    labels: int
    depth: int
    dtype: jnp.dtype

    @nn.compact
    def __call__(self, words: Array) -> tuple[Array, Array, Array]:
        features = nn.LayerNorm()(nn.Embed(VOCABULARY, self.depth)(words).mean(1))
        kernel = self.param("kernel", nn.initializers.zeros, (self.depth, self.labels))
        # Start at the labels' base rate, or the first steps go to learning that alone.
        prior = nn.initializers.constant(jnp.log(POSITIVES / self.labels))
        return (
            features.astype(self.dtype),
            kernel.astype(self.dtype),
            self.param("bias", prior, self.labels),
        )


def fused_loss(features: Array, kernel: Array, bias: Array, indices: Array) -> Array:
    labels = jaxloss.Positives(indices)
    return jaxloss.linear_sigmoid_cross_entropy(features, kernel, labels, bias=bias)


def dense_loss(features: Array, kernel: Array, bias: Array, indices: Array) -> Array:
    logits = features @ kernel + bias[None]
    labels = jnp.put_along_axis(jnp.zeros(logits.shape, bool), indices, True, -1, inplace=False)
    return optax.sigmoid_binary_cross_entropy(logits, labels).sum(-1).mean()


def documents(seed: int, options: argparse.Namespace) -> tuple[Array, Array]:
    """A batch of word indices and label indices. A quarter of the words are noise."""
    words_key, labels_key = jax.random.split(jax.random.key(0))
    topic_words = jax.random.randint(words_key, (options.topics, WORDS), 0, VOCABULARY)
    topic_labels = jax.random.randint(labels_key, (options.topics, POSITIVES), 0, options.labels)
    topic_key, noise_key, swap_key = jax.random.split(jax.random.key(seed + 1), 3)
    topics = jax.random.randint(topic_key, options.batch, 0, options.topics)
    noise = jax.random.randint(noise_key, (options.batch, WORDS), 0, VOCABULARY)
    swapped = jax.random.bernoulli(swap_key, 0.25, noise.shape)
    return jnp.where(swapped, noise, topic_words[topics]), topic_labels[topics]


def train(name: str, loss: Loss, model: Tagger, options: argparse.Namespace) -> str:
    optimizer = optax.adam(optax.cosine_decay_schedule(options.learning_rate, options.steps))
    params = model.init(jax.random.key(0), documents(0, options)[0])
    state = optimizer.init(params)

    def step(params: optax.Params, state: optax.OptState, seed: int) -> tuple:
        words, indices = documents(seed, options)
        gradients = jax.grad(lambda params: loss(*model.apply(params, words), indices))(params)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state

    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, 0).compile()
    start = time.perf_counter()
    for seed in trange(options.steps, desc=name):
        params, state = jax.block_until_ready(compiled(params, state, seed))
    milliseconds = 1e3 * (time.perf_counter() - start) / options.steps
    memory = compiled.memory_analysis()
    peak = (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**20

    words, indices = (part[:1024] for part in documents(options.steps, options))  # Unseen.
    features, kernel, bias = model.apply(params, words)
    ranked = jax.lax.top_k(features @ kernel + bias[None], POSITIVES)[1]
    hits = (ranked[:, :, None] == indices[:, None]).any(-1)
    return f"{name:8}{hits[:, 0].mean():8.3f}{hits.mean():8.3f}{milliseconds:10.1f}{peak:10.0f}"


def main() -> None:
    on_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", type=int, default=100_000)
    parser.add_argument("--topics", type=int, default=300 if on_cpu else 20_000)
    parser.add_argument("--batch", type=int, default=128 if on_cpu else 4096)
    parser.add_argument("--steps", type=int, default=80 if on_cpu else 500)
    parser.add_argument("--learning-rate", type=float, default=0.03)
    options = parser.parse_args()

    model = Tagger(options.labels, 32 if on_cpu else 128, jnp.float32 if on_cpu else jnp.bfloat16)
    rows = [
        train("jaxloss", fused_loss, model, options),
        train("Optax", dense_loss, model, options),
    ]
    print(f"\nSynthetic data, {options.labels} labels, batches of {options.batch}")
    print(f"{'':8}{'P@1':>8}{f'P@{POSITIVES}':>8}{'ms/step':>10}{'peak MiB':>10}", *rows, sep="\n")


if __name__ == "__main__":
    main()
