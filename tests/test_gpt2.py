"""Real distilgpt2 weights: the fine-tuning example, and accuracy on a trained model's head.

Without a network, set JAXLOSS_GPT2_HEAD to an .npz file of `features` [N, D], `embedding` [C, D]
and `labels` [N] for the accuracy tests.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import erf, expit, softmax
from test_layer_dtypes import definition, errors, in_tensor_float

import jaxloss

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parent.parent / "examples"
MODEL = "distilbert/distilgpt2"


def run_example(*arguments):
    command = [sys.executable, EXAMPLES / "finetune_gpt2.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def finetune(*arguments):
    """Perplexities, and accuracies in percent, each before and after."""
    result = run_example("--steps", "10", "--batch", "4", *arguments)
    assert result.returncode == 0, result.stderr
    assert re.search(r"\d ms, \d+ MiB", result.stdout)
    return np.array(re.findall(r"perplexity (\S+), .* (\S+)%", result.stdout), float).T


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        import finetune_gpt2
    return finetune_gpt2


@pytest.fixture(scope="module")
def finetuned():
    return finetune()


def test_example_learns(finetuned):
    perplexity, accuracy = finetuned
    # The text changes with Python's version. Misplaced weights give hundreds or more.
    assert 25 < perplexity[0] < 90
    assert accuracy[0] > 20
    assert perplexity[1] < 0.97 * perplexity[0]


@pytest.mark.exhaustive
def test_example_learns_as_optax_does(finetuned, example):
    (perplexity, accuracy), folder = finetuned, example.gpt2.find(MODEL)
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


def tanh_gelu(x):
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


ACTIVATIONS = {
    "gelu_new": tanh_gelu,
    "gelu_fast": tanh_gelu,
    "gelu_pytorch_tanh": tanh_gelu,
    "gelu": lambda x: x / 2 * (1 + erf(x / 2**0.5)),
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * expit(x),
    "swish": lambda x: x * expit(x),
}
TINY = {
    "model_type": "gpt2",
    "vocab_size": 11,
    "n_positions": 5,
    "n_embd": 8,
    "n_layer": 2,
    "n_head": 2,
}


def tiny_logits(tokens, config):
    """GPT-2 in NumPy float64, and the random weights that it drew on the way."""
    rng, weights = np.random.default_rng(0), {}

    def drawn(name, *shape):
        return weights.setdefault(name, rng.normal(0, 0.5, shape).astype(np.float32)).astype(float)

    def dense(name, x, width):
        return x @ drawn(f"{name}.weight", x.shape[-1], width) + drawn(f"{name}.bias", width)

    def norm(name, x):
        spread = np.sqrt(x.var(-1, keepdims=True) + config.get("layer_norm_epsilon", 1e-5))
        x = (x - x.mean(-1, keepdims=True)) / spread
        return x * drawn(f"{name}.weight", 8) + drawn(f"{name}.bias", 8)

    heads = config.get("num_attention_heads", config["n_head"])
    activation = ACTIVATIONS[config.get("activation_function", "gelu_new")]
    x = drawn("wte.weight", 11, 8)[tokens] + drawn("wpe.weight", 5, 8)
    for i in range(2):
        mixed = dense(f"h.{i}.attn.c_attn", norm(f"h.{i}.ln_1", x), 24)
        query, key, value = (part.reshape(5, heads, -1) for part in np.split(mixed, 3, -1))
        scores = np.einsum("qhd,khd->hqk", query, key)
        scores /= (8 / heads) ** 0.5 if config.get("scale_attn_weights", True) else 1
        scores /= i + 1 if config.get("scale_attn_by_inverse_layer_idx") else 1
        read = np.einsum("hqk,khd->qhd", softmax(np.where(np.tri(5), scores, -np.inf), -1), value)
        x = x + dense(f"h.{i}.attn.c_proj", read.reshape(5, 8), 8)
        inner = dense(f"h.{i}.mlp.c_fc", norm(f"h.{i}.ln_2", x), config.get("n_inner") or 32)
        x = x + dense(f"h.{i}.mlp.c_proj", activation(inner), 8)
    head = "wte" if config.get("tie_word_embeddings", True) else "lm_head"
    return norm("ln_f", x) @ drawn(f"{head}.weight", 11, 8).T, weights


@pytest.fixture
def checkpoint(example, tmp_path):
    """Writes a folder with distilgpt2's tokenizer."""
    from safetensors.numpy import save_file

    def write(config, weights):
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "tokenizer.json").symlink_to(example.gpt2.find(MODEL) / "tokenizer.json")
        save_file(weights, tmp_path / "model.safetensors")
        return str(tmp_path)

    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield write


@pytest.mark.parametrize(
    "fields",
    [
        {"n_inner": None, "reorder_and_upcast_attn": True, "add_cross_attention": False},
        {"n_inner": 6},
        {"num_attention_heads": 4},
        {"layer_norm_epsilon": 0.1},
        {"scale_attn_weights": False},
        {"scale_attn_by_inverse_layer_idx": True},
        {"tie_word_embeddings": False},
        *({"activation_function": name} for name in ACTIVATIONS),
    ],
    ids=str,
)
@pytest.mark.sampled(period=2)
def test_config_is_honoured(example, checkpoint, fields):
    config, tokens = TINY | fields, np.array([3, 10, 0, 3, 7])
    expected, weights = tiny_logits(tokens, config)
    model, params, _ = example.gpt2.load(checkpoint(config, weights))
    np.testing.assert_allclose(jax.jit(model.apply)(params, tokens[None])[0], expected, atol=5e-6)


@pytest.mark.parametrize(
    ("field", "value", "named"),
    [
        ("add_cross_attention", True, "add_cross_attention"),
        ("is_causal", False, "is_causal"),
        ("pruned_heads", {"0": [1]}, "pruned_heads"),
        ("quantization_config", {"bits": 4}, "quantization_config"),
        ("auto_map", {"AutoModel": "mine.Model"}, "auto_map"),
        ("activation_function", "mish", "activation_function"),
        ("tie_word_embeddings", False, "lm_head.weight"),
        ("n_positions", 64, "wpe.weight"),
    ],
)
def test_config_is_refused_by_name(example, checkpoint, field, value, named):
    folder = checkpoint(TINY | {field: value}, tiny_logits(np.arange(5), TINY)[1])
    with pytest.raises(ValueError, match=f" {named} "):
        example.gpt2.load(folder)


def test_example_refuses_too_few_positions(checkpoint):
    result = run_example(checkpoint(TINY, tiny_logits(np.arange(5), TINY)[1]))
    assert result.returncode == 2 and "n_positions is 5" in result.stderr


def test_a_tokenizer_that_cuts_and_pads_reads_all_the_text(example, tmp_path):
    original, changed = example.gpt2.find(MODEL) / "tokenizer.json", tmp_path / "tokenizer.json"
    truncation = {"direction": "Right", "max_length": 128, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 128}, "direction": "Right", "pad_to_multiple_of": None}
    padding |= {"pad_id": 50256, "pad_type_id": 0, "pad_token": "<|endoftext|>"}
    saved = json.loads(original.read_bytes()) | {"truncation": truncation, "padding": padding}
    changed.write_text(json.dumps(saved))
    encode = example.gpt2.read_tokenizer(changed)
    assert encode("Hello world") == [saved["model"]["vocab"][w] for w in ("Hello", "Ġworld")]
    expected = example.read_passages(example.gpt2.read_tokenizer(original))
    np.testing.assert_equal(example.read_passages(encode), expected)


def test_example_masks_the_prompt_of_unsigned_tokens(example):
    _, labels = example.inputs_and_labels(np.full((1, 65), 65436, np.uint16))
    assert labels.tolist() == [[-100] * 15 + [65436] * 49]


def head_from_the_hub(example):
    model, params, encode = example.gpt2.load(MODEL)
    passages = example.read_passages(encode)[1][:4]
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        logits = jax.jit(jaxloss.lazy_logits(model.apply))(params, passages[:, :-1])
    return logits.features.reshape(-1, model.width), logits.kernel.T, passages[:, 1:].ravel()


@pytest.fixture(scope="module")
def head(request):
    if file := os.environ.get("JAXLOSS_GPT2_HEAD"):
        with np.load(file) as saved:
            return saved["features"], saved["embedding"], saved["labels"]
    return jax.device_get(head_from_the_hub(request.getfixturevalue("example")))


def exact(name, features, embedding, labels, rounded=lambda array: array):
    """In float64: the log-probabilities, and the slopes of one statistic in both factors."""
    features, embedding = (rounded(part.astype(np.float64)) for part in (features, embedding))
    terms, slopes = definition("labels", logits := features @ embedding.T, labels)
    slopes = rounded(-slopes if name == "log_prob" else definition(name, logits, labels)[1])
    return -terms, slopes @ embedding, slopes.T @ features


def found(name, implementation, features, embedding, labels):
    def loss(features, embedding):
        return jaxloss.token_loss(
            lambda stats: stats[name],
            jaxloss.LinearLogits(features, embedding.T, precision="default"),
            labels,
            reduction="sum",
            statistics=("log_prob", name),
            implementation=implementation,
        )

    gradients, statistics = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(features, embedding)
    return statistics["log_prob"], *gradients


@pytest.mark.parametrize(
    "path", ["xla", "xla-of-a-gpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("name", ["log_prob", "entropy"])
@pytest.mark.sampled(period=2)
def test_accuracy_on_a_trained_head(name, head, implementation, engine_on_a_gpu):
    """Unlike random logits, GPT-2's lie far from 0, and a few of its features are huge."""
    head = *(part.astype(jnp.bfloat16) for part in head[:2]), head[2]
    (log_probs, *gradients), right = found(name, implementation, *head), exact(name, *head)
    gaps = [errors(*pair)[0] for pair in zip(gradients, right[1:], strict=True)]
    print(log_prob_error := np.abs(log_probs - right[0]).max(), gaps)
    assert log_prob_error < 1e-3
    assert all(gap < 0.004 for gap in gaps)


@pytest.mark.parametrize(
    "path", ["xla-of-a-gpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("name", ["log_prob", "entropy"])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16], ids=["float32", "mixed"])
def test_a_trained_float32_kernel_is_as_accurate_as_tensor_float(
    dtype, name, head, implementation, engine_on_a_gpu
):
    head = head[0].astype(dtype), *head[1:]
    references = exact(name, *head), exact(name, *head, in_tensor_float)
    for result, right, rounded in zip(found(name, implementation, *head), *references, strict=True):
        print(ours := errors(result, right), theirs := errors(rounded, right))
        if dtype == np.float32 or result.ndim == 1:
            np.testing.assert_array_less(ours, 1.5 * theirs)
        else:
            assert ours[0] < 0.004


@pytest.mark.gpu  # A CPU has no TensorFloat-32 to fall into.
def test_a_few_tokens_in_mixed_precision(head):
    head = head[0][:128].astype(jnp.bfloat16), head[1], head[2][:128]
    results = zip(found("entropy", None, *head), exact("entropy", *head), strict=True)
    print(gaps := [errors(*pair)[0] for pair in results])
    assert max(gaps) < 0.004
