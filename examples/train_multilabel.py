"""Trains a Flax classifier to name both digits in a picture of two, one over the other.

The pictures are the UCI handwritten digits (Alpaydin and Kaynak) that scikit-learn ships.
"""

import argparse

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits
from sklearn.metrics import f1_score
from sklearn.model_selection import train_test_split
from tqdm import trange

import jaxloss

BATCH = 256


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, pixels: Array) -> Array:
        for _ in range(2):
            pixels = nn.relu(nn.Dense(256)(pixels))
        return nn.Dense(10)(pixels)


def overlay(key: Array, pixels: Array, digits: Array, count: int) -> tuple[Array, Array]:
    """`count` pictures of two digits each, and which of the ten digits each shows."""
    chosen = jax.random.randint(key, (count, 2), 0, len(pixels))
    return pixels[chosen].max(1), (digits[chosen, None] == jnp.arange(10)[None, None]).any(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--implementation", choices=["xla", "mosaic_gpu"], help="default: the faster"
    )
    parser.add_argument("--steps", type=int, default=3000)
    arguments = parser.parse_args()

    # Split before overlaying, so that no held-out digit is part of a training picture.
    pixels, digits = load_digits(return_X_y=True)
    parts = train_test_split(pixels / 16, digits, test_size=0.2, random_state=0)
    train_pixels, test_pixels, train_digits, test_digits = map(jnp.asarray, parts)

    model = Classifier()
    optimizer = optax.adamw(optax.cosine_decay_schedule(5e-3, arguments.steps), weight_decay=0.1)
    init_key, train_key, test_key = jax.random.split(jax.random.key(0), 3)
    params = model.init(init_key, train_pixels[:1])
    state = optimizer.init(params)

    def loss(params: optax.Params, pictures: Array, labels: Array) -> Array:
        logits = model.apply(params, pictures)
        return jaxloss.sigmoid_binary_cross_entropy(
            logits, labels, reduction="mean", implementation=arguments.implementation
        )

    @jax.jit
    def step(params: optax.Params, state: optax.OptState, index: int) -> tuple:
        batch = overlay(jax.random.fold_in(train_key, index), train_pixels, train_digits, BATCH)
        value, gradients = jax.value_and_grad(loss)(params, *batch)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    progress = trange(arguments.steps, desc=f"training on {jax.devices()[0].device_kind}")
    for index in progress:
        params, state, value = step(params, state, index)
        if index % 100 == 0:
            progress.set_postfix(loss=f"{value:.4f}")

    pictures, labels = overlay(test_key, test_pixels, test_digits, 5000)
    predicted = np.asarray(model.apply(params, pictures) > 0)
    print(f"held-out F1: {f1_score(labels, predicted, average='micro'):.3f}")
    print(f"every digit right: {(predicted == labels).all(1).mean():.1%}")


if __name__ == "__main__":
    main()
