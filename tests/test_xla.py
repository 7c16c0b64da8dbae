"""What XLA makes of the losses: memory on a CPU, and launches on a GPU."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalogue import BY_NAME, assert_matches, over
from jax.test_util import check_grads

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="about the CPU backend")


def compiled(function, *arguments):
    return jax.jit(function).lower(*arguments).compile()


@on_cpu
@over(["binary", "sigmoid", "positives", "categorical", "kl", "integer"])
@pytest.mark.parametrize("shape", [(64, 2048), (67, 2051)], ids=str)
def test_a_cpu_writes_no_terms_to_memory(loss, shape):
    x, y = loss.draw(shape)
    step = jax.value_and_grad(partial(loss.function, reduction="mean"))
    assert compiled(step, x, y).memory_analysis().temp_size_in_bytes < x.nbytes / 4


def test_a_gradient_alone_does_not_compute_the_value():
    loss = BY_NAME["categorical"]
    gradient = jax.grad(partial(loss.function, reduction="mean"))
    assert " log(" not in compiled(gradient, *loss.draw((8, 100))).as_text()


@over(["binary", "label", "kl", "softmax", "integer", "distillation"])
@pytest.mark.parametrize("shape", [(2, 3, 33), (3, 101)], ids=str)
def test_sums_in_runs_count_every_term_once(loss, shape):
    x, y = loss.draw(shape)
    rows = np.random.default_rng(3).random(shape[:-1], np.float32)
    weights = rows if loss.per_example else rows[..., None]
    options = {"weights": weights, "where": weights > 0.2}
    expected = loss.expected(x, y, "mean", **options)
    value = jax.jit(partial(loss.function, reduction="mean"))(x, y, **options)
    np.testing.assert_allclose(value, expected[0], rtol=2e-5)
    assert_matches(loss.function, x, y, expected, reduction="mean", **options)


@over(["kl", "softmax_smooth", "integer", "distillation"])
def test_classes_in_front_of_other_axes(loss):
    x, y = loss.draw((2, 3, 23))
    value, gradient = loss.expected(x, y, "sum")
    x, y = (np.moveaxis(array, -1, 1) if array.ndim == 3 else array for array in (x, y))
    expected = value, lambda cotangent: np.moveaxis(gradient(cotangent), -1, 1)
    assert_matches(loss.function, x, y, expected, reduction="sum", axis=1)


@over(["integer"], slow=[BY_NAME[name] for name in ("sigmoid", "kl", "softmax", "distillation")])
def test_second_derivatives_of_wide_rows(loss, x64):
    x, y = loss.draw((2, 70), np.float64)
    check_grads(jax.jit(lambda x: loss.function(x, y, reduction="mean")), (x,), order=2)


@pytest.mark.gpu
@over(["softmax", "integer", "distillation"])
def test_a_small_softmax_gradient_is_one_launch(loss):
    x, y = loss.draw((128, 1000), jnp.bfloat16)
    text = compiled(jax.vmap(jax.grad(loss.function)), x, y).as_text()
    assert len(re.findall(r" fusion\(", text.split("ENTRY")[1])) == 1
