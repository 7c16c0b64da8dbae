"""The snippets of "Your trainer" on Tunix's and keras-hub's own models, against their own losses.

They need Python 3.14 and packages that no extra installs. `.ci/run` has the command.
"""

import dataclasses
import os
import re
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"

import jax
import jax.numpy as jnp
import keras
import keras_hub
import numpy as np
import optax
import pytest
from flax import nnx
from training import assert_trees_close
from tunix.models.gemma import model as gemma
from tunix.models.qwen3 import model as qwen3
from tunix.rl import algo_core, common, function_registry
from tunix.rl.grpo.grpo_learner import GRPOConfig
from tunix.sft import peft_trainer, utils

import jaxloss

PAGE = {}
TEXT = (Path(__file__).parent.parent / "docs" / "your-trainer.md").read_text()
for script in re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL):
    exec(script, PAGE)

RNG = np.random.default_rng(22)
TOKENS = RNG.integers(1, 64, (2, 8)).astype(np.int32)
MASK = np.arange(8) < np.array([[8], [5]])
SIZES = {"num_layers": 1, "embed_dim": 16, "hidden_dim": 16, "num_heads": 2, "head_dim": 8}
# The logits of these tokens and classes would take 4 GiB.
MANY_TOKENS, MANY_CLASSES = np.ones((128, 64), np.int32), 2**17


@pytest.fixture(autouse=True)
def as_models_are_written():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def gemma2(classes):
    config = dataclasses.replace(
        gemma.ModelConfig.gemma2_2b(), **SIZES, num_kv_heads=1, num_embed=classes
    )
    return gemma.Gemma(dataclasses.replace(config, final_logit_softcap=0.5), rngs=nnx.Rngs(0))


def qwen(classes):
    config = dataclasses.replace(
        qwen3.ModelConfig.qwen3_8b(), **SIZES, num_kv_heads=1, vocab_size=classes
    )
    return qwen3.Qwen3(config, rngs=nnx.Rngs(0))


def model_inputs(tokens, mask):
    return {
        "input_tokens": tokens,
        "input_mask": mask,
        "positions": utils.build_positions_from_mask(mask),
        "attention_mask": utils.make_causal_attn_mask(mask),
    }


def value_and_gradients(loss):
    return nnx.jit(nnx.value_and_grad(lambda *inputs: loss(*inputs).primary_loss.compute()))


def test_the_flax_snippet():
    rngs, tokens = nnx.Rngs(0), np.where(MASK, TOKENS, -100)
    model = nnx.Sequential(nnx.Embed(64, 4, rngs=rngs), nnx.Linear(4, 64, rngs=rngs))
    terms = optax.softmax_cross_entropy_with_integer_labels(model(TOKENS[:, :-1]), TOKENS[:, 1:])
    assert_trees_close(PAGE["next_token_loss"](model, tokens), terms.mean(where=MASK[:, 1:]))


@pytest.mark.parametrize("make", [gemma2, qwen])
def test_peft_trainer(make):
    steps = []
    for loss in (PAGE["sft_loss"], None):
        model, config = make(64), peft_trainer.TrainingConfig(eval_every_n_steps=9, max_steps=2)
        start = jax.tree.map(np.array, nnx.state(model, nnx.Param))
        trainer = peft_trainer.PeftTrainer(model, optax.sgd(0.01), config)
        trainer.with_gen_model_input_fn(lambda x: model_inputs(x.input_tokens, x.input_mask))
        trainer = trainer.with_loss_fn(loss) if loss else trainer
        trainer.train([peft_trainer.TrainingInput(TOKENS, MASK)] * 2)
        moves = jax.tree.map(np.subtract, nnx.state(model, nnx.Param), start)
        steps.append((trainer.metrics_logger.get_metric("", "loss", "train"), moves))
    np.testing.assert_allclose(steps[0][0], steps[1][0], rtol=1e-5)
    assert max(np.abs(move).max() for move in jax.tree.leaves(steps[1][1])) > 1e-4
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 2e-7), *(s[1] for s in steps))


@pytest.mark.parametrize("make", [gemma2, qwen])
def test_tunix_builds_no_logits(make):
    step = value_and_gradients(lambda model, inputs: PAGE["sft_loss"](model, **inputs))
    lowered = step.lower(make(MANY_CLASSES), model_inputs(MANY_TOKENS, MANY_TOKENS > 0))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 2**30


@pytest.mark.parametrize("old", [None, np.float32(RNG.normal(-4.2, 0.3, (2, 5)))])
def test_grpo(old):
    config = GRPOConfig(beta=0.0, loss_agg_mode="token-mean", policy_loss_fn="jaxloss")
    config.temperature = 0.7
    prompt, completion = np.split(np.where(MASK, TOKENS, 0), [3], 1)
    example = common.TrainExample(
        prompt, prompt > 0, completion, completion > 0, np.float32([1.5, -0.5]), None, old
    )
    found, expected = (
        value_and_gradients(lambda *inputs, loss=loss: loss(*inputs, config, 0, 99))(
            gemma2(64), example
        )
        for loss in (function_registry.get_policy_loss_fn("jaxloss"), algo_core.grpo_loss_fn)
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert_trees_close(ours, theirs)


def causal_model(name, classes):
    keras.utils.set_random_seed(0)
    sizes = {"num_layers": 1, "hidden_dim": 16, "intermediate_dim": 16, "dropout": 0.2}
    if name == "gpt2":
        backbone = keras_hub.models.GPT2Backbone(classes, num_heads=2, **sizes)
        return keras_hub.models.GPT2CausalLM(backbone)
    heads = {"num_query_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    backbone = keras_hub.models.GemmaBackbone(classes, **heads, **sizes, final_logit_soft_cap=0.5)
    return keras_hub.models.GemmaCausalLM(backbone)


@pytest.mark.parametrize("name", ["gpt2", "gemma"])
def test_fit(name):
    plain, wrapped = causal_model(name, 64), causal_model(name, 64)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    plain.compile(keras.optimizers.SGD(0.1), loss, weighted_metrics=None)
    inputs = {"token_ids": TOKENS, "padding_mask": np.ones_like(MASK)}
    data = inputs, np.roll(TOKENS, -1, 1), np.float32(MASK)
    found, expected = (
        model.fit(*data[:2], sample_weight=data[2], epochs=3, shuffle=False, verbose=0).history
        for model in (PAGE["compiled"](wrapped, keras.optimizers.SGD(0.1)), plain)
    )
    np.testing.assert_allclose(found["loss"], expected["loss"], rtol=1e-5)
    # The variables include dropout's seeds.
    for ours, theirs in zip(wrapped.variables, plain.variables, strict=False):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-4, atol=1e-6)


def test_keras_builds_no_logits():
    fused = PAGE["compiled"](causal_model("gemma", MANY_CLASSES), "sgd")
    state = [
        [v.value for v in vs] for vs in (fused.trainable_variables, fused.non_trainable_variables)
    ]
    inputs = {"token_ids": MANY_TOKENS, "padding_mask": MANY_TOKENS > 0}

    def loss(trainable, others, inputs):
        return fused.loss(inputs["token_ids"], fused.stateless_call(trainable, others, inputs)[0])

    compiled = jax.jit(jax.grad(loss)).lower(*state, inputs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**30


def test_eager_calls_advance_keras_and_a_variable_is_its_array():
    def make():
        keras.utils.set_random_seed(0)
        return keras.Sequential(
            [keras.Input((4,)), keras.layers.Dropout(0.5), keras.layers.Dense(7)]
        )

    lazy, plain, x = make(), make(), jnp.ones((3, 4))
    for _ in range(2):
        logits = jaxloss.lazy_logits(lazy)(x, training=True)
        np.testing.assert_allclose(logits.materialize(), plain(x, training=True), atol=1e-6)
    head = lazy.layers[-1]
    logits = jaxloss.LinearLogits(x, head.kernel, bias=head.bias)
    expected = optax.softmax_cross_entropy_with_integer_labels(head(x), np.arange(3))
    for spelt in (logits, logits[:] + head.bias):
        found = jaxloss.softmax_cross_entropy_with_integer_labels(spelt, [0, 1, 2])
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_loss_that_a_layer_adds_raises():
    model = keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(4, activity_regularizer="l2"), keras.layers.Dense(7)]
    )
    with pytest.raises(TypeError, match="add_loss"):
        jaxloss.lazy_logits(model)(jnp.ones((3, 4)))
