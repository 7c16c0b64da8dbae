"""Real distilgpt2 weights: the fine-tuning example, and accuracy on a trained model's head.

Without a network, set JAXLOSS_GPT2_HEAD to an .npz file of `features` [N, D], `embedding` [C, D]
and `labels` [N] for the accuracy tests. Arrays of uint16 are read as the bits of bfloat16.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloss

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parent.parent / "examples"
MODEL = "distilbert/distilgpt2"


def run_example(*arguments):
    command = [sys.executable, EXAMPLES / "finetune_gpt2.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def finetune(*arguments):
    """Perplexities, and accuracies in percent, each before and after."""
    result = run_example("--steps", "6", "--batch", "4", *arguments)
    assert result.returncode == 0, result.stderr
    assert re.search(r"\d ms, \d+ MiB", result.stdout)
    return np.array(re.findall(r"perplexity (\S+), .* (\S+)%", result.stdout), float).T


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        import finetune_gpt2
    return finetune_gpt2


def test_example_learns_as_optax_does(example):
    perplexity, accuracy = finetune()
    # The text changes with Python's version. Misplaced weights give hundreds or more.
    assert 25 < perplexity[0] < 90
    assert accuracy[0] > 20
    assert perplexity[1] < 0.97 * perplexity[0]

    folder = example.gpt2.find(MODEL)
    optax_perplexity, optax_accuracy = finetune(folder, "--loss", "optax")
    np.testing.assert_allclose(perplexity, optax_perplexity, rtol=2e-3)
    np.testing.assert_allclose(accuracy, optax_accuracy, atol=0.3)


def test_held_out_text_is_not_trained_on(example):
    encode = example.gpt2.read_tokenizer(example.gpt2.find(MODEL) / "tokenizer.json")
    training, held_out = (
        {tuple(row[i : i + 10]) for row in rows.tolist() for i in range(len(row) - 9)}
        for rows in example.read_passages(encode)
    )
    assert training and held_out and not training & held_out


def test_example_explains_a_bad_checkpoint(tmp_path):
    def complaint(folder):
        result = run_example(folder)
        assert result.returncode == 2 and "Traceback" not in result.stderr
        return result.stderr

    assert "is not a folder" in complaint(tmp_path / "absent")
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    assert "lacks model.safetensors, tokenizer.json" in complaint(tmp_path)
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "tokenizer.json").touch()
    assert "'bert', not 'gpt2'" in complaint(tmp_path)


def head_from_the_hub(example):
    model, params, encode = example.gpt2.load(MODEL)
    passages = example.read_passages(encode)[1][:4]
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        hidden, embedding = jax.jit(model.apply)(params, passages[:, :-1])
    return hidden.reshape(-1, model.width), embedding, passages[:, 1:].ravel()


def as_bfloat16(array):
    array = np.asarray(array)
    return array.view(jnp.bfloat16) if array.dtype == np.uint16 else array.astype(jnp.bfloat16)


@pytest.fixture(scope="module")
def head(request):
    if file := os.environ.get("JAXLOSS_GPT2_HEAD"):
        with np.load(file) as saved:
            features, embedding, labels = saved["features"], saved["embedding"], saved["labels"]
    else:
        features, embedding, labels = head_from_the_hub(request.getfixturevalue("example"))
    return as_bfloat16(features), as_bfloat16(embedding), labels.astype(np.int32)


@pytest.fixture(scope="module")
def exact(head):
    """In float64: the log-probabilities, and the mean loss's two gradients."""
    features, embedding = (part.astype(np.float64) for part in head[:2])
    at_labels = np.arange(len(features)), head[2]
    logits = features @ embedding.T
    logits -= logits.max(-1, keepdims=True)
    log_probs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    slopes = np.exp(log_probs)
    slopes[at_labels] -= 1
    slopes /= len(features)
    return log_probs[at_labels], slopes @ embedding, slopes.T @ features


@pytest.mark.parametrize(
    "path", ["xla", "xla-of-a-gpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
def test_accuracy_on_a_trained_head(head, exact, implementation):
    """Unlike random logits, GPT-2's lie far from 0, and a few of its features are huge."""

    def loss(features, embedding, labels):
        return jaxloss.softmax_cross_entropy_with_integer_labels(
            jaxloss.LinearLogits(features, embedding.T),
            labels,
            reduction="mean",
            statistics=("log_prob",),
            implementation=implementation,
        )

    gradients, statistics = jax.jit(jax.grad(loss, argnums=(0, 1), has_aux=True))(*head)
    log_prob_error = np.abs(np.asarray(statistics["log_prob"], np.float64) - exact[0]).max()
    features_error, embedding_error = (
        np.linalg.norm(np.asarray(found, np.float64) - expected) / np.linalg.norm(expected)
        for found, expected in zip(gradients, exact[1:], strict=True)
    )
    print(f"{log_prob_error=:.2e} {features_error=:.3%} {embedding_error=:.3%}")
    assert log_prob_error < 1e-3
    assert features_error < 0.004
    assert embedding_error < 0.004
