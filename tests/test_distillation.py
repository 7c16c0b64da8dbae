"""`distillation_loss` against its two parts in NumPy float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from catalogue import assert_close, wide

import jaxloss
from jaxloss import LinearLogits


def expected(student, teacher, labels, share, temperature):
    """The mean over the labelled examples, and its slopes in both logits."""
    hard, of_hard = reference.softmax_integer(student, labels.clip(0))
    soft, of_soft = reference.softmax_kl(student, teacher, temperature)
    of_teacher = reference.softmax_kl_target(student, teacher, temperature)
    weight, each = (1 - share) * temperature**2, (labels >= 0) / (labels >= 0).sum()
    slopes = share * of_hard + weight * of_soft, weight * of_teacher
    return each @ (share * hard + weight * soft), *(each[:, None] * slope for slope in slopes)


@pytest.mark.parametrize("classes", [10, 1031, 151936])
def test_on_arrays(classes, path, implementation):
    if classes > 1031 and not path.startswith("gpu"):
        pytest.skip("sized for a GPU")
    rng, examples = np.random.default_rng(1), 130 if classes == 10 else 3
    student, teacher = np.float32(3 * rng.standard_normal((2, examples, classes)))
    labels = np.where(np.arange(examples) == 1, -100, rng.integers(classes, size=examples))
    value, *slopes = expected(wide(student), wide(teacher), labels, 0.3, 2.0)
    teacher[1] = np.nan

    def mean(*logits):
        options = {"ignore_index": -100, "reduction": "mean", "implementation": implementation}
        return jaxloss.distillation_loss(*logits, labels, label_share=0.3, temperature=2, **options)

    found, gradients = jax.jit(jax.value_and_grad(mean, (0, 1)))(student, teacher)
    assert_close(found, value)
    for gradient, slope in zip(gradients, slopes, strict=True):
        assert_close(gradient, slope)


def test_on_two_layers_with_learnt_options(implementation):
    rng, labels = np.random.default_rng(2), np.array([3, -100, 300, 0])
    shapes = (4, 8), (8, 301), (4, 12), (12, 301)
    h, w, g, v = (rng.standard_normal(shape).astype(jnp.bfloat16) for shape in shapes)

    def mean(w, share, temperature):
        options = {"label_share": share, "temperature": temperature, "ignore_index": -100}
        options |= {"reduction": "mean", "implementation": implementation}
        return jaxloss.distillation_loss(LinearLogits(h, w), LinearLogits(g, v), labels, **options)

    def exact(share=0.3, temperature=2.0):
        return expected(wide(h) @ wide(w), wide(g) @ wide(v), labels, share, temperature)

    value, gradients = jax.jit(jax.value_and_grad(mean, (0, 1, 2)))(w, 0.3, 2.0)
    assert_close(value, exact()[0])
    assert_close(gradients[0], wide(h).T @ exact()[1], 2e-2)
    assert_close(gradients[1], exact(share=1)[0] - exact(share=0)[0])
    hotter, colder = (exact(temperature=2 + step)[0] for step in (1e-5, -1e-5))
    assert_close(gradients[2], (hotter - colder) / 2e-5, 1e-4)


def test_labels_alone_ignore_an_infinite_divergence():
    value, gradient = jax.value_and_grad(jaxloss.distillation_loss)(
        np.float32([0, 0, -np.inf]), np.zeros(3), 0, label_share=1
    )
    assert_close(value, np.log(2))
    assert_close(gradient, [-0.5, 0.5, 0])
