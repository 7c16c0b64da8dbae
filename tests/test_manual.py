"""The manual's recipes, as the pages spell them, against NumPy float64 and with padding."""

import doctest
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from catalogue import assert_close, wide
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxloss

DOCS = Path(__file__).parent.parent / "docs"


def names_of(page):
    text, names = (DOCS / page).read_text(), {"jax": jax, "jnp": jnp, "jaxloss": jaxloss}
    for script in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(script, names)
    for example in doctest.DocTestParser().get_examples(text):
        exec(example.source, names)
    return names


def masked_mean(logits, labels):
    """The mean over the labels that are not -100, and its gradient."""
    labels = np.asarray(labels)
    terms, slopes = reference.softmax_integer(wide(logits), labels.clip(0))
    keep = labels != -100
    return terms[keep].mean(), keep[..., None] * slopes / keep.sum()


def auto_mesh():
    return jax.make_mesh((8,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"(?:::: |\| `)jaxloss\.(\w+)", (DOCS / "reference.md").read_text())
    assert sorted(listed) == sorted([*jaxloss.__all__, "keras"])


def test_options():
    page = names_of("options.md")
    terms = reference.softmax_integer(wide(page["logits"]), np.array([0, 0, 1]))[0]
    assert_close(page["weighted"], np.average(terms, weights=[1, 0, 2]))
    whole_batch = map(np.concatenate, zip(*page["batches"], strict=True))
    assert_close(page["accumulated"], masked_mean(*whole_batch)[0])
    right = np.argmax(wide(page["logits"]), -1) == np.asarray(page["tokens"])
    assert_close(page["accuracy"], right[[0, 2]].mean())


def test_the_global_mean_counts_every_device():
    page = names_of("sharding.md")
    arrays = page["logits"], page["labels"]
    expected, slopes = masked_mean(*arrays)
    step = jax.jit(jax.value_and_grad(page["global_mean"]))
    value, gradient = step(*jax.device_put(arrays, page["split"]))
    assert_close(page["loss"], expected)
    assert_close(value, expected)
    assert_close(gradient, slopes)


def test_a_named_split_gives_the_same_mean():
    page, mesh = names_of("sharding.md"), auto_mesh()
    arrays = jax.device_put((page["logits"], page["labels"]), NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        value, gradient = jax.jit(jax.value_and_grad(page["mean_with_kernel"]))(*arrays)
    expected, slopes = masked_mean(*arrays)
    assert_close(value, expected)
    assert_close(gradient, slopes)


@pytest.mark.parametrize(("name", "has_kernel"), [("mean", False), ("mean_with_kernel", True)])
def test_a_named_split_keeps_the_kernel(name, has_kernel, pretend_gpu):
    step, mesh = jax.jit(jax.grad(names_of("sharding.md")[name])), auto_mesh()
    rows = NamedSharding(mesh, P("data"))
    logits = jax.ShapeDtypeStruct((65536, 8192), jnp.bfloat16, sharding=rows)
    with jax.set_mesh(mesh):
        traced = step.trace(logits, jax.ShapeDtypeStruct((65536,), np.int32, sharding=rows))
        assert ("mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()) == has_kernel


def test_a_language_models_head():
    rng = np.random.default_rng(0)
    hidden, embedding = (4 * rng.standard_normal(s, np.float32) for s in [(2, 5, 3), (7, 3)])
    tokens = np.array([[3, 1, 6, 0, 2], [4, 5, -100, -100, -100]])
    step = jax.value_and_grad(names_of("linear-logits.md")["next_token_loss"], (0, 1), has_aux=True)
    (value, found), gradients = jax.jit(step)(hidden, embedding, tokens)
    logits, chain = reference.layer_logits(wide(hidden[:, :-1]), wide(embedding.T), softcap=30.0)
    expected, slopes = masked_mean(logits, tokens[:, 1:])
    assert_close(value, expected)
    assert_close(-found["log_prob"].sum() / 5, expected)
    np.testing.assert_array_equal(found["prediction"], logits.argmax(-1) * (tokens[:, 1:] >= 0))
    assert_close(gradients[0][:, :-1], chain(slopes)["features"])
    assert_close(gradients[1].T, chain(slopes)["kernel"])


def test_distillation():
    rng, mask = np.random.default_rng(1), np.array([[1, 1, 1], [1, 0, 0]])
    arrays = [rng.standard_normal(s, np.float32) for s in [(2, 3, 4), (4, 7), (2, 3, 6), (6, 7)]]
    step = jax.value_and_grad(names_of("linear-logits.md")["teacher_loss"], 1)
    value, gradient = jax.jit(step)(*arrays, mask)
    student, chain = reference.layer_logits(*map(wide, arrays[:2]))
    terms, slopes = reference.softmax_kl(student, wide(arrays[2]) @ wide(arrays[3]), 2.0)
    assert_close(value, 2.0**2 * np.average(terms, weights=mask))
    assert_close(gradient, chain(2.0**2 * mask[..., None] * slopes / mask.sum())["kernel"])


def test_the_policy_loss():
    logits, tokens = np.float32([[[2, 0, -1], [0, 1, 3], [np.nan] * 3]]), np.array([[0, 1, -100]])
    old, advantages = np.float32([[-1, -2.2, np.nan]]), np.float32([2])
    loss, _ = names_of("linear-logits.md")["policy_loss"](logits, tokens, old, advantages)
    stats = reference.statistics(wide(logits[0, :2]), tokens[0, :2])[0]
    ratios = 1.2, np.exp(stats["log_prob"][1] + 2.2)
    assert_close(loss, -2 * np.mean(ratios) - 0.01 * stats["entropy"].mean())


@pytest.mark.parametrize("sampled", [[], [4, 0, 6, 4]], ids=["in batch", "sampled"])
def test_sampled_softmax(sampled):
    rng, positives = np.random.default_rng(2), np.array([0, 3, 0])
    queries, table, log_q = (rng.standard_normal(s, np.float32) for s in [(3, 4), (7, 4), 7])
    recipe = jax.jit(names_of("retrieval.md")["sampled_softmax"])
    terms = []
    for query, own in zip(wide(queries), positives, strict=True):
        odds = np.exp(wide(table) @ query - log_q)
        rivals = [item for item in [*positives, *sampled] if item != own]
        terms.append(np.log1p(odds[rivals].sum() / odds[own]))
    assert_close(recipe(queries, table, positives, np.int32(sampled), log_q), np.mean(terms))


def test_evaluation_leaves_out_seen_items_and_padding():
    queries, table = np.float32([[1], [1], [-1], [np.nan]]), np.float32([[0], [1], [2], [3], [4]])
    seen = np.array([[4, 3], [4, -1], [0, 1], [99, 99]])
    recall, best = names_of("retrieval.md")["evaluate"](
        queries, table, np.array([1, 1, 0, -100]), seen, 2
    )
    assert_close(recall, 2 / 3)
    assert best.tolist() == [[2, 1], [3, 2], [2, 3], [-1, -1]]


def test_arcface():
    rng, labels = np.random.default_rng(3), np.array([2, 0, 4, 1])
    features, centres = (rng.standard_normal(s) for s in [(4, 5), (6, 5)])
    features[0] = centres[2] + 0.05  # Without the margin, its label has all the probability.
    features, centres = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (features, centres))

    def definition(features):
        angles = np.arccos(features @ centres.T) + 0.5 * (np.arange(6) == labels[:, None])
        return reference.softmax_integer(64 * np.cos(np.minimum(angles, np.pi)), labels)[0].mean()

    step = jax.value_and_grad(names_of("retrieval.md")["arcface"])
    value, gradient = jax.jit(step)(np.float32(features), np.float32(centres), labels)
    move = 1e-7 * rng.standard_normal(features.shape)
    assert_close(value, definition(features))
    change = (definition(features + move) - definition(features - move)) / 2
    assert_close((wide(gradient) * move).sum(), change, 1e-4)
