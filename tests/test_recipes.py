"""Runs the very text of docs/recipes.md and docs/migrating.md against NumPy, on padded input.

The calls for Paddle and Caffe2 are replayed from recordings, in test_recordings.py.
"""

import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import reference
from scipy.special import expit, log_softmax, softmax, xlogy

import jaxloss

DOCS = Path(__file__).parent.parent / "docs"
assert_close = partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-6)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


@pytest.fixture(scope="module")
def recipes():
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (DOCS / "recipes.md").read_text(), re.DOTALL):
        exec(block, names)
    return SimpleNamespace(**names)


def central_differences(function, arrays):
    slopes = [np.zeros_like(array) for array in arrays]
    for which, slope in enumerate(slopes):
        for index in np.ndindex(slope.shape):
            for step in (1e-6, -1e-6):
                moved = [array.copy() for array in arrays]
                moved[which][index] += step
                slope[index] += function(*moved) / (2 * step)
    return slopes


def assert_agree(ours, expected, *arrays):
    """Compares the values, and the gradients in every array."""
    value, gradients = jax.jit(jax.value_and_grad(lambda arrays: ours(*arrays)))(arrays)
    assert_close(value, expected(*arrays))
    for gradient, slope in zip(gradients, central_differences(expected, arrays), strict=True):
        assert_close(gradient, slope)


TOKENS = np.array([[-100, -100, 3, 0, 6], [1, 5, 2, -100, -100]])
REJECTED = np.array([[-100, -100, 4, -100, -100], [1, 0, 0, 6, -100]])
HIDDEN, EMBEDDING = normal(2, 5, 3), normal(7, 3)


def answers(hidden, embedding, tokens):
    """For each sequence, the log-probabilities of its real tokens."""
    return [
        np.array(
            [
                log_softmax(embedding @ states[t - 1])[row[t]]
                for t in range(1, len(row))
                if row[t] != -100
            ]
        )
        for states, row in zip(hidden, tokens, strict=True)
    ]


def test_language_model(recipes):
    log_p = log_softmax(HIDDEN @ EMBEDDING.T, -1)
    tokens = TOKENS.copy()
    tokens[1, 1] = log_p[1, 0].argmax()  # So that the accuracy is not 0.
    assert_agree(
        lambda *layer: recipes.language_model_loss(*layer, tokens)[0],
        lambda *layer: -np.concatenate(answers(*layer, tokens)).mean(),
        HIDDEN,
        EMBEDDING,
    )
    _, logged = jax.jit(recipes.language_model_loss)(HIDDEN, EMBEDDING, tokens)
    rows, times = np.nonzero(tokens != -100)
    rows, times = rows[times > 0], times[times > 0]
    log_p = log_p[rows, times - 1]
    assert_close(logged["accuracy"], np.mean(log_p.argmax(-1) == tokens[rows, times]))
    assert_close(logged["entropy"], -(np.exp(log_p) * log_p).sum(-1).mean())


def test_dpo(recipes):
    frozen, other = EMBEDDING + normal(7, 3, seed=1), normal(2, 5, 3, seed=1)

    def ours(chosen, rejected, embedding):
        sides = (chosen, embedding, TOKENS), (rejected, embedding, REJECTED)
        references = (HIDDEN, frozen, TOKENS), (other, frozen, REJECTED)
        return recipes.dpo_loss(*(recipes.token_log_probs(*side) for side in sides + references))

    def expected(chosen, rejected, embedding):
        def total(*side):
            return np.array([answer.sum() for answer in answers(*side)])

        won = total(chosen, embedding, TOKENS) - total(HIDDEN, frozen, TOKENS)
        lost = total(rejected, embedding, REJECTED) - total(other, frozen, REJECTED)
        return -np.log(expit(0.1 * (won - lost))).mean()

    assert_agree(ours, expected, HIDDEN, other, EMBEDDING)


def test_grpo(recipes):
    frozen = [(HIDDEN, EMBEDDING + 0.4 * normal(7, 3, seed=seed)) for seed in (1, 2)]
    advantages = np.array([1.5, -0.5])

    def ours(*layer):
        log_probs = (recipes.token_log_probs(*each, TOKENS) for each in (layer, *frozen))
        return recipes.grpo_loss(*log_probs, advantages, TOKENS)

    def expected(*layer):
        new, old, base = (
            np.exp(np.concatenate(answers(*each, TOKENS))) for each in (layer, *frozen)
        )
        advantage, ratio = np.repeat(advantages, [3, 2]), new / old
        clipped = np.where(advantage > 0, np.minimum(ratio, 1.2), np.maximum(ratio, 0.8))
        assert 0 < (clipped != ratio).sum() < len(ratio)
        return np.mean(0.04 * (base / new - np.log(base / new) - 1) - clipped * advantage)

    assert_agree(ours, expected, HIDDEN, EMBEDDING)
    assert recipes.grpo_loss(*np.zeros((3, 2, 4)), advantages, np.full((2, 5), -100)) == 0


def test_top_k_distillation(recipes):
    indices = np.array([[[6, 0, 2], [3, 1, -1]], [[5, -1, -1], [-1, -1, -1]]])
    top_logits = np.where(indices >= 0, normal(2, 2, 3), 50.0)

    def expected(hidden, kernel):
        terms = []
        for token, count in [((0, 0), 3), ((0, 1), 2), ((1, 0), 1)]:
            student = log_softmax(hidden[token] @ kernel / 2)[indices[token][:count]]
            terms.append(-4 * softmax(top_logits[token][:count] / 2) @ student)
        return np.mean(terms)

    assert_agree(
        lambda *layer: recipes.top_k_distillation_loss(*layer, indices, top_logits),
        expected,
        HIDDEN[:, :2],
        EMBEDDING.T,
    )


@pytest.mark.parametrize(
    ("matches", "divisor"),
    [([[2, -1, -2, 0], [-2, -1, -1, 2]], 3), ([[-1, -1, -2, -1], [-2, -1, -1, -1]], 1)],
    ids=["positives", "background"],
)
def test_detection(recipes, matches, divisor):
    matches = np.array(matches)

    def expected(logits):
        p, positive = expit(logits[matches != -2]), matches[matches != -2][:, None] == np.arange(3)
        terms = np.where(positive, 0.25 * (1 - p) ** 2 * np.log(p), 0.75 * p**2 * np.log1p(-p))
        return -terms.sum() / divisor

    logits = np.where(matches[..., None] == -2, np.nan, normal(2, 4, 3))
    assert_agree(lambda logits: recipes.detection_loss(logits, matches), expected, logits)
    assert_close(recipes.detection_loss(logits, matches), expected(logits))  # With the checks on.


@pytest.mark.parametrize("axis", [-1, 1])
def test_segmentation(recipes, axis):
    labels = np.array([[[0, 255, 3], [2, 2, 1]], [[255, 255, 255], [3, 0, 255]]], np.uint8)
    weights, real = np.array([0.5, 1, 2, 5]), labels != 255

    def expected(logits):
        log_p = log_softmax(np.moveaxis(logits, axis, -1)[real], -1)
        return -np.average(log_p[range(len(log_p)), labels[real]], weights=weights[labels[real]])

    assert_agree(
        lambda logits: recipes.segmentation_loss(logits, labels, weights, axis),
        expected,
        np.moveaxis(normal(2, 2, 3, 4), -1, axis),
    )


def test_hard_negatives(recipes):
    real = np.array([[True, True, False], [True, False, False], [True, True, True]])

    def expected(queries, passages):
        return -log_softmax(20 * queries @ passages[real].T, -1)[range(3), [0, 2, 3]].mean()

    assert_agree(
        partial(recipes.retrieval_loss, real=real),
        expected,
        0.2 * normal(3, 4),
        0.2 * normal(3, 3, 4),
    )


@pytest.mark.parametrize("shape", [(2, 5), (2, 5, 1)])
def test_keras(recipes, shape):
    real = TOKENS != -100
    assert_agree(
        partial(recipes.keras_loss, TOKENS.astype(np.float32).reshape(shape)),
        lambda logits: -log_softmax(logits[real], -1)[range(real.sum()), TOKENS[real]].mean(),
        normal(2, 5, 7),
    )


def other_libraries():
    """The names that the tables use, and what each row's left side gives, in the page's order."""
    h, W, b, h2, W2 = normal(4, 3), normal(5, 3), normal(5), normal(4, 2), normal(5, 2)
    x, z, v = normal(4, 5), normal(4, 5, seed=1), np.array([0.5, 1, 2, 5, 3])
    labels, keep = np.array([3, 1, 0, 4]), np.array([True, False, True, True])
    classes = np.array([True, True, False, True, False])
    log_q, log_p, p = log_softmax(x, -1), log_softmax(z, -1), expit(x)
    y = t = softmax(np.where(np.eye(4, 5), -np.inf, z), -1)  # With a 0 in each row.
    w = keep[:, None] * expit(normal(4, 5, seed=2))
    a, beta, c, s, T = 0.01, 0.3, 2.0, 0.1, 1.5
    indices, kernel = np.where(keep, labels, -100), W.T
    names = dict(locals())

    def surprise(logits, **options):
        return reference.softmax_integer(logits[keep], labels[keep], **options)[0]

    def weighted(logits, **options):
        return surprise(logits, class_weights=v, **options).sum() / v[labels[keep]].sum()

    def kl(log_q, log_p):
        return (np.exp(log_p) * (log_p - log_q)).sum(-1)

    layer, dense, pointwise = h @ W.T + b, -(y * log_q).sum(-1), xlogy(t, t) - t * log_q
    return names, {
        "Optax": [
            dense.mean(),
            dense[keep].mean(),
            dense,
            -(((1 - s) * y + s / 5) * log_q).sum(-1),
            pointwise[:, classes].sum(-1),
            kl(log_q, log_p),
            kl(log_softmax(x / T, -1), log_softmax(z / T, -1)),
        ],
        "PyTorch": [
            -(w * (y * np.log(p) + (1 - y) * np.log1p(-p))).mean(),
            -(w * (v * y * np.log(p) + (1 - y) * np.log1p(-p))).mean(),
            weighted(x),
            -(v * y * log_q).sum() / 4,
            weighted(log_q),
            weighted(layer, label_smoothing=s),
            pointwise.sum() / 4,
            reference.focal(x, y, alpha=0.25)[0],
        ],
        "Liger": [
            surprise(layer).mean(),
            surprise(c * np.tanh(layer / c), z_loss=a, label_smoothing=s).mean(),
            weighted(layer),
            reference.softmax_js(x, z, beta)[0][keep].mean(),
            kl(log_q, log_p)[keep].mean(),
            reference.softmax_js(h @ W.T, h2 @ W2.T, beta, T)[0][keep].mean(),
            pointwise.sum() / 4,
        ],
        "tokamax": [
            reference.softmax_integer(h @ kernel, labels)[0].sum(),
            surprise(h @ kernel).mean(),
        ],
    }


@pytest.mark.parametrize("library", ["Optax", "PyTorch", "Liger", "tokamax"])
def test_table_of_calls(library):
    names, expected = other_libraries()
    section = (DOCS / "migrating.md").read_text().split(f"\n## {library}\n")[1].split("\n## ")[0]
    calls = re.findall(r"^\|[^|]+\| `([^`]+)`[^|]*\|$", section, re.MULTILINE)
    values = jax.jit(lambda: [eval(call, vars(jaxloss) | names) for call in calls])()
    for call, value, right in zip(calls, values, expected[library], strict=True):
        assert_close(value, right, err_msg=call)
