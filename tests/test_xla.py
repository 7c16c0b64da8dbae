"""What XLA makes of the losses: its memory, and the forms of sum that a CPU gets."""

from functools import partial

import jax
import numpy as np
import pytest
import reference
from catalogue import BY_NAME, assert_close, assert_matches, over, wide
from jax.test_util import check_grads

import jaxloss

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="about the CPU backend")


def compiled(function, *arguments):
    return jax.jit(function).lower(*arguments).compile()


@on_cpu
@over(["binary", "sigmoid", "categorical", "kl", "integer"])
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
@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
@pytest.mark.sampled(period=3)
def test_sums_count_every_term_once(loss, shape, platform, request):
    if platform != "cpu":
        request.getfixturevalue("compile_as")(platform)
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
@pytest.mark.sampled
@pytest.mark.slow
def test_second_derivatives_of_wide_rows(loss, x64):
    x, y = loss.draw((2, 70), np.float64)
    check_grads(jax.jit(lambda x: loss.function(x, y, reduction="mean")), (x,), order=2)


@on_cpu
@pytest.mark.parametrize("slots", [8, 17, 33, 1000])
def test_positives_take_little_memory_at_any_count(slots):
    x, indices = np.zeros((1024, 4096), np.float32), np.zeros((1024, slots), np.int32)
    step = jax.value_and_grad(partial(BY_NAME["positives"].function, reduction="mean"))
    assert compiled(step, x, indices).memory_analysis().temp_size_in_bytes < x.nbytes


@pytest.mark.parametrize("is_split", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_many_sparse_labels_are_never_made_dense(is_split):
    rng = np.random.default_rng(5)
    x, values, weights = (rng.random(shape, np.float32) for shape in [(8, 1800), (8, 20), 1800])
    indices, keep = rng.integers(-1, 1800, (8, 20)), np.arange(1800) != 7
    indices[0], indices[1, :5] = -1, [1799, 0, 0, -1, 7]
    labels = reference.spread(indices, values, 1800)[:, keep]
    terms, slopes = reference.softmax_dense(wide(x[:, keep]), labels, weights[keep], 0.1)

    @jax.value_and_grad
    def step(x, labels):
        options = {"class_weights": weights, "label_smoothing": 0.1, "reduction": "sum"}
        return jaxloss.softmax_cross_entropy(x, labels, where=keep[None], **options)

    labels = jaxloss.SparseLabels(indices, values)
    if is_split and len(jax.devices()) > 1:
        x = jax.device_put(x, jax.NamedSharding(jax.make_mesh((2, 2), ("b", "c")), jax.P("b", "c")))
    value, gradient = (run := compiled(step, x, labels))(x, labels)
    assert_close(value, terms.sum())
    assert_close(gradient, np.insert(slopes, 7, 0, axis=1))
    assert run.memory_analysis().temp_size_in_bytes < x.nbytes
