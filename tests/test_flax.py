"""Flax's variables, and training steps that accumulate gradients with `optax.MultiSteps`.

Every test that needs `flax.nnx` is here, because CI also runs a JAX that is too new for it.
"""

import re
from functools import partial

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from catalogue import assert_close, wide
from flax import nnx
from training import assert_trees_close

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


class LanguageModel(nnx.Module):
    def __init__(self, head, classes=50):
        rngs = nnx.Rngs(0)
        self.embed, self.norm = nnx.Embed(classes, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        self.dropout, self.head = nnx.Dropout(0.3, rngs=rngs), head(8, classes, rngs=rngs)

    def __call__(self, tokens):
        return self.head(self.features(tokens))

    def features(self, tokens):
        self.embedded = nnx.Intermediate(self.embed(tokens))
        return self.dropout(self.norm(self.embedded[...]))

    def tied(self, tokens):
        return self.embed.attend(self.features(tokens))


LORA = partial(nnx.LoRALinear, lora_rank=2, b_initializer=nn.initializers.normal())
TOKENS = RNG.integers(0, 50, (2, 5))
# Each gets `lazy_logits`, or a function that changes nothing.
CALLS = {
    "model": lambda lazy, model, tokens: lazy(model)(tokens),
    "method": lambda lazy, model, tokens: lazy(model.tied)(tokens),
    "argument": lambda lazy, model, tokens: lazy(lambda x, m: m["a"](x))(tokens, m={"a": model}),
    "jit": lambda lazy, model, tokens: lazy(nnx.jit(LanguageModel.__call__))(model, tokens),
    "remat": lambda lazy, model, tokens: lazy(nnx.remat(LanguageModel.__call__))(model, tokens),
}


def nnx_step(call, lazy, loss):
    def total(model, tokens):
        return loss(call(lazy, model, tokens)[:, :-1], tokens[:, 1:]).mean()

    return nnx.jit(nnx.value_and_grad(total))


def numbers_of(model):
    def plain(array):
        is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(array) % 1000 if is_key else array

    return jax.tree.map(plain, nnx.state(model))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "head"), [("model", LORA), *((name, nnx.Linear) for name in CALLS)]
)
@jax.numpy_rank_promotion("allow")
def test_a_lazy_nnx_model_trains_and_advances_alike(name, head):
    found = []
    for lazy, library in (jaxloss.lazy_logits, jaxloss), (lambda f: f, optax):
        model = LanguageModel(head)
        step = nnx_step(CALLS[name], lazy, library.softmax_cross_entropy_with_integer_labels)
        found.append((step(model, TOKENS), numbers_of(model)))
    for ours, theirs in zip(*found, strict=True):
        assert_trees_close(ours, theirs)


@jax.numpy_rank_promotion("allow")
def test_eager_calls_draw_new_dropout_masks():
    lazy, plain = LanguageModel(nnx.Linear), LanguageModel(nnx.Linear)
    for _ in range(2):
        assert_close(jaxloss.lazy_logits(lazy)(TOKENS).materialize(), plain(TOKENS))
    assert_trees_close(numbers_of(lazy), numbers_of(plain))


@jax.numpy_rank_promotion("allow")
def test_a_frozen_nnx_head_builds_neither_logits_nor_its_gradient():
    def loss(model, tokens):
        logits = jaxloss.lazy_logits(model)(tokens)
        options = {"reduction": "mean", "memory_limit": 2**24}
        return jaxloss.softmax_cross_entropy_with_integer_labels(logits, tokens, **options)

    step = nnx.jit(nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam)))
    lowered = step.lower(LanguageModel(LORA, 2**14), np.zeros((16, 512), int))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 2**25
    assert "-> tensor<2x16384xf32>" in (text := lowered.as_text())
    assert not re.search(r"dot_general.*-> tensor<8x16384xf32>", text)


def test_a_teacher_from_outside_the_gradient():
    teacher = nnx.Linear(3, 5, use_bias=False, rngs=nnx.Rngs(0))

    def loss(logits):
        return jaxloss.softmax_kl_divergence(logits, jaxloss.lazy_logits(teacher)(INPUTS)).sum()

    expected = reference.softmax_kl(np.zeros(LABELS.shape), wide(teacher(INPUTS)), 1.0)[1]
    assert_close(jax.jit(jax.grad(loss))(np.zeros(LABELS.shape, np.float32)), expected)


@jax.numpy_rank_promotion("allow")
def test_state_that_would_be_lost_raises():
    model = LanguageModel(nnx.Linear)
    with pytest.raises(flax.errors.TraceContextError):
        jaxloss.lazy_logits(lambda x: model.head(model.dropout(x)))(np.ones((2, 8)))

    def counted(model, tokens):
        model.calls = 1
        return model(tokens)

    with pytest.raises(TypeError, match="another of its attributes"):
        jaxloss.lazy_logits(counted)(LanguageModel(nnx.Linear), TOKENS)
