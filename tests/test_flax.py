"""Flax training steps that accumulate gradients with `optax.MultiSteps`."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
import reference
from catalogue import assert_close, wide

import jaxloss

RNG = np.random.default_rng(16)
INPUTS = RNG.standard_normal((2, 4, 3), np.float32)
LABELS = RNG.random((2, 4, 5)) < 0.3
KEEP = RNG.random((2, 4, 5)) < 0.8
OPTIMIZER = optax.MultiSteps(optax.sgd(2.0), every_k_schedule=2)


@pytest.fixture(autouse=True)
def standard_promotion():
    with jax.numpy_dtype_promotion("standard"):  # MultiSteps mixes ints and floats.
        yield


def micro_batch_loss(logits, index):
    options = {"where": jax.numpy.asarray(KEEP)[index], "normalizer": KEEP.sum()}
    labels = jax.numpy.asarray(LABELS)[index]
    return jaxloss.sigmoid_binary_cross_entropy(logits, labels, reduction="sum", **options)


def after_one_step_on_the_whole_batch(kernel):
    slopes = KEEP * reference.sigmoid(wide(INPUTS) @ wide(kernel), wide(LABELS))[1] / KEEP.sum()
    return wide(kernel) - np.einsum("mbd,mbc->dc", INPUTS, slopes)


def test_linen():
    model = nn.Dense(5, use_bias=False)
    start = params = model.init(jax.random.key(0), INPUTS[0])
    state = OPTIMIZER.init(params)

    @jax.jit
    def step(params, state, inputs, index):
        gradients = jax.grad(lambda p: micro_batch_loss(model.apply(p, inputs), index))(params)
        updates, state = OPTIMIZER.update(gradients, state)
        return optax.apply_updates(params, updates), state

    for index, inputs in enumerate(INPUTS):
        params, state = step(params, state, inputs, index)
    assert_close(
        params["params"]["kernel"], after_one_step_on_the_whole_batch(start["params"]["kernel"])
    )


def test_nnx():
    try:
        from flax import nnx
    except (ImportError, AttributeError) as error:
        pytest.skip(f"flax.nnx does not import on this JAX: {error}")
    model = nnx.Linear(3, 5, use_bias=False, rngs=nnx.Rngs(0))
    expected = after_one_step_on_the_whole_batch(model.kernel[...])
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, inputs, index):
        optimizer.update(model, nnx.grad(lambda m: micro_batch_loss(m(inputs), index))(model))

    for index, inputs in enumerate(INPUTS):
        step(model, optimizer, inputs, index)
    assert_close(model.kernel[...], expected)
