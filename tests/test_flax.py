"""Flax's variables, and training steps that accumulate gradients with `optax.MultiSteps`.

Every test that needs `flax.nnx` is here, because CI also runs a JAX that is too new for it.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from catalogue import assert_close, wide
from flax import nnx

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
    options = {"where": jnp.asarray(KEEP)[index], "normalizer": KEEP.sum()}
    labels = jnp.asarray(LABELS)[index]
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
    model = nnx.Linear(3, 5, use_bias=False, rngs=nnx.Rngs(0))
    expected = after_one_step_on_the_whole_batch(model.kernel[...])
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, inputs, index):
        optimizer.update(model, nnx.grad(lambda m: micro_batch_loss(m(inputs), index))(model))

    for index, inputs in enumerate(INPUTS):
        step(model, optimizer, inputs, index)
    assert_close(model.kernel[...], expected)


def test_flax_variables_count_as_their_arrays():
    logits, labels = np.float32([[2, 0, -1], [0, 1, 3], [1, 1, 0]]), np.array([0, 2, 1])
    integer = jaxloss.softmax_cross_entropy_with_integer_labels

    class Head(nnx.Module):
        def __init__(self):
            self.kernel, self.scale = nnx.Param(jnp.eye(3)), nnx.Param(jnp.ones(()))
            self.logits, self.weights = nnx.Param(jnp.array(logits)), nnx.Variable(jnp.ones(3))

    @jax.numpy_dtype_promotion("strict")
    def total(head):
        layer = jaxloss.LinearLogits(head.logits, head.kernel, scale=head.scale)
        options = {"class_weights": head.weights, "normalizer": head.scale, "reduction": "sum"}
        pairs = jaxloss.siglip_loss(head.logits, head.kernel, scale=head.scale, bias=0)
        dense = integer(head.logits, labels, **options)
        return dense + integer(layer, labels, reduction="sum") + 0 * pairs

    value, gradients = nnx.jit(nnx.value_and_grad(total))(Head())
    terms, slopes = reference.softmax_integer(wide(logits), labels)
    assert_close(value, 2 * terms.sum())
    assert_close(gradients["logits"][...], 2 * slopes)
    assert_close(gradients["kernel"][...], logits.T @ slopes)
