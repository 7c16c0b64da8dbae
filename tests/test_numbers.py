"""Small inputs that are easy to get wrong. Expected values are from mpmath."""

from functools import partial

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import optax
import pytest
import reference
from catalogue import BY_NAME, assert_close, value_and_gradient, wide

import jaxloss

INF, NAN = np.inf, np.nan
sigmoid = jaxloss.sigmoid_binary_cross_entropy
focal = jaxloss.sigmoid_focal_loss
softmax = jaxloss.softmax_cross_entropy
integer = jaxloss.softmax_cross_entropy_with_integer_labels
distillation = jaxloss.softmax_kl_divergence

# name: (function, predictions, labels, options, value, gradient of the sum)
# fmt: off
KERNEL_CASES = {
    "infinite logits agree": (sigmoid, [INF, -INF], [1, 0], {}, [0, 0], [0, 0]),
    "infinite logits disagree": (sigmoid, [INF, -INF], [0, 1], {}, [INF, INF], [1, -1]),
    "infinite logits, bool": (sigmoid, [INF, INF], [True, False], {}, [0, INF], [0, 1]),
    "zero weight on inf": (sigmoid, [INF], [0], {"weights": 0.0}, [0], [0]),
    "zero pos_weight on inf": (sigmoid, [-INF], [1], {"pos_weight": 0.0}, [0], [0]),
    "tail": (sigmoid, 25, 1, {}, 1.388794e-11, -1.388794e-11),
    "slope at zero": (sigmoid, 0, 1, {}, 0.6931472, -0.5),
    "pos_weight on soft labels": (sigmoid, 2, 0.1, {"pos_weight": 10}, 2.041163, 0.6735144),
    "smoothing": (sigmoid, 3, 1, {"label_smoothing": 0.2}, 0.3485874, 0.05257413),
    "masked NaN label": (sigmoid, [1, 2], [1, NAN], {"where": [True, False], "reduction": "sum"},
                         0.3132617, [-0.2689414, 0]),
    "padded indices": (sigmoid, [1, 2, 3], jaxloss.Positives(np.array([0, -1])),
                       {"reduction": "sum"}, 5.488777, [-0.2689414, 0.8807971, 0.9525741]),
    "confident indices": (sigmoid, [25, -25], jaxloss.Positives(np.array([0])),
                          {"reduction": "sum"}, 2.777589e-11, [-1.388794e-11, 1.388794e-11]),
    "focal, gamma below 1": (focal, 20, 1, {"gamma": 0.5}, 9.357623e-14, -1.403643e-13),
    "focal, gamma 0": (focal, [INF, 0], 1, {"gamma": 0}, [0, 0.6931472], [0, -0.5]),
    "focal, infinite": (focal, [INF, -INF], 1, {}, [0, INF], [0, -1]),
    "focal root, infinite": (focal, [INF, -INF], 1, {"gamma": 0.5}, [0, INF], [0, -1]),
    "-inf on an unused class": (softmax, [1, 0, -INF], [1, 0, 0], {}, 0.3132617,
                                [-0.2689414, 0.2689414, 0]),
    "confident softmax": (softmax, [25, 0], [1, 0], {}, 1.388794e-11,
                          [-1.388794e-11, 1.388794e-11]),
    "confident integer": (integer, [25, 0], 0, {}, 1.388794e-11, [-1.388794e-11, 1.388794e-11]),
    "infinite softmax": (integer, [[INF, 0], [INF, 0], [-INF, 0], [-INF, -INF]], [0, 1, 0, 0], {},
                         [0, INF, INF, INF], [[0, 0], [1, -1], [-1, 1], [-1, 0]]),
    "per-row weights": (integer, [[0, 0], [0, 0]], [0, 0], {"weights": [0, 2]}, [0, 1.386294],
                        [[0, 0], [-1, 1]]),
    "no positives": (focal, [0] * 4, 0, {"reduction": "sum", "normalizer": 0}, 0.6931472,
                     [0.2982868] * 4),
    "slack below 0": (softmax, [0, -1e9], [1, -1e-8], {}, 0, [0, 0]),
    "slack above 1": (sigmoid, 1000, 1.0078125, {}, 0, 0),
    "masked NaN pos_weight": (sigmoid, [[0, 0]], [[1, 1]],
                              {"pos_weight": [1, NAN], "where": [[1, 0]]},
                              [[0.6931472, 0]], [[-0.5, 0]]),
    "infinite weight, masked row": (sigmoid, np.zeros((2, 256)), 1,
                                    {"where": np.arange(512).reshape(2, 256) >= 256,
                                     "reduction": "sum",
                                     "weights": [[INF], [1 / 256]]},
                                    0.6931472, np.repeat([[0], [-1 / 512]], 256, 1)),
    "asymmetric, infinite": (jaxloss.asymmetric_loss, [INF, -INF, INF, -INF], [1, 1, 0, 0], {},
                             [0, INF, 2.440043, 0], [0, -1, 0, 0]),
    "asymmetric, no margin": (jaxloss.asymmetric_loss, [INF, 200, -INF], 0,
                              {"margin": 0, "gamma_negative": 0.5}, [INF, 200, 0], [1, 1, 0]),
    "softmax focal, saturated": (jaxloss.softmax_focal_loss,
                                 [[INF, 0], [-INF, 0], [200, 0], [20, 0]],
                                 [0, 0, 0, 0], {"gamma": 0.5}, [0, INF, 0, 9.357623e-14],
                                 [[0, 0], [-1, 1], [0, 0], [-1.403643e-13, 1.403643e-13]]),
    "disjoint and padded": (jaxloss.softmax_js_divergence, [INF, 0, -INF], [-INF, 0, -INF], {},
                            0.6931472, [0, 0, 0]),
    "confident sparse": (softmax, [25, 0, -INF],
                         jaxloss.SparseLabels(np.array([0, -1]), np.array([1, NAN])),
                         {}, 1.388794e-11, [-1.388794e-11, 1.388794e-11, 0]),
    "underflowing target": (distillation, [0, 0], [0, -120], {}, 0.6931472, [-0.5, 0.5]),
    "an empty teacher": (distillation, [0, 0], [-INF, -INF], {}, NAN, [NAN, NAN]),
    "an empty teacher, JS": (jaxloss.softmax_js_divergence, [0, 0], [-INF, -INF], {}, NAN,
                             [NAN, NAN]),
    "masked rows of padding": (distillation, [-INF, -INF], [-INF, -INF], {"where": False}, 0,
                               [0, 0]),
}
XLA_CASES = {
    "clipped gradient": (jaxloss.binary_cross_entropy, 1e-9, 1, {}, 20.72327, -1e9),
    "zero on both sides": (jaxloss.kl_divergence, [0, -INF], [1, 0], {}, 0, [-1, 0]),
}
# fmt: on


def assert_case(function, x, y, options, value, gradient):
    y = y if isinstance(y, jaxloss.Positives | jaxloss.SparseLabels) else np.asarray(y)
    found = value_and_gradient(function, np.asarray(x, np.float32), y, **options)
    np.testing.assert_allclose(found[0], value, rtol=4e-6)
    np.testing.assert_allclose(found[1], gradient, rtol=4e-6)


@pytest.mark.parametrize("name", KERNEL_CASES)
def test_case_on_every_path(name, implementation):
    function, *case = KERNEL_CASES[name]
    assert_case(partial(function, implementation=implementation), *case)


@pytest.mark.parametrize("name", XLA_CASES)
def test_case(name):
    assert_case(*XLA_CASES[name])


@pytest.mark.parametrize("z", [-15.0, 0.0, 15.0])
@pytest.mark.parametrize("label", [0.0, False])
def test_curvature_survives_in_the_tails_and_at_zero(z, label):
    exact = mpmath.diff(lambda z: mpmath.log1p(mpmath.exp(z)), z, 2)
    np.testing.assert_allclose(jax.jit(jax.hessian(sigmoid))(z, label), float(exact), rtol=1e-5)


def test_focal_curvature_is_finite_far_in_the_tail():
    with mpmath.workdps(80):
        exact = mpmath.diff(
            lambda z: (1 + mpmath.exp(z)) ** -1.5 * mpmath.log1p(mpmath.exp(-z)), 20, 2
        )
    curvature = jax.jit(jax.hessian(partial(focal, gamma=1.5)))
    np.testing.assert_allclose(curvature(20.0, 1), float(exact), rtol=1e-4)
    assert curvature(45.0, 1) == 0  # The exact value, 9e-49, is below float32's range.


def test_forward_mode_and_curvature_follow_the_clamped_rule():
    def squared(p):
        return jax.lax.map(lambda p: jaxloss.binary_cross_entropy(p, 1), p[None]).sum() ** 2

    assert_close(jax.jvp(lambda p: jaxloss.binary_cross_entropy(p, 1), [0.0], [1.0])[1], -1e12)
    assert_close(jax.hessian(squared)(jnp.zeros(())), 2 * 1e24 + 2 * 100 * 1e12)


@pytest.mark.parametrize(
    "function", [jaxloss.binary_cross_entropy, jaxloss.categorical_cross_entropy]
)
def test_curvature_is_finite_on_the_floors(function):
    total = partial(function, reduction="sum")
    hessian = jax.jit(jax.hessian(total, (0, 1)))(jnp.array([0.0, 1.0]), jnp.array([0.5, 0.5]))
    assert all(np.isfinite(block).all() for block in jax.tree.leaves(hessian))


def test_forward_mode_with_a_logit_of_minus_infinity():
    slopes = jax.jacfwd(softmax)(jnp.array([1, 0, -INF]), jnp.array([1, 0, 0]))
    np.testing.assert_allclose(slopes, [-0.2689414, 0.2689414, 0], rtol=1e-6)


def test_labels_are_not_rounded_to_half_precision(implementation):
    function = partial(sigmoid, implementation=implementation)
    _, slope = value_and_gradient(function, jnp.bfloat16(8), np.float32(0.999))
    assert_close(slope, 6.646e-4)


def test_half_precision_softmax_keeps_its_loss(implementation):
    loss = integer(jnp.array([40, 36], jnp.bfloat16), 0, implementation=implementation)
    assert_close(loss, 0.01814993)


def test_distillation_near_zero(implementation):
    function = partial(distillation, implementation=implementation)
    assert 0 <= function([0, 1, 2 + 2**-12], [0.0, 1, 2]) < 6.64e-9 + 1e-7
    slopes = jax.jit(jax.grad(function, 1))(jnp.zeros(2), jnp.array([0.0, -120]))
    np.testing.assert_allclose(slopes, 0, atol=1e-30)


def test_float8_with_loss_scaling():
    x = jnp.zeros((64, 64), jnp.float8_e4m3fn)
    slopes = jax.grad(lambda x: 4096 * sigmoid(x, 1, reduction="mean"))(x)
    assert (slopes.dtype, set(wide(slopes).flat)) == (x.dtype, {-0.5})


@pytest.mark.parametrize("reduction", ["mean", "weighted_mean"])
def test_a_class_weight_sums_the_gradients_of_many_examples(reduction):
    x, labels = np.zeros((2**22, 2), np.float32), np.zeros(2**22, np.int32)
    step = jax.grad(lambda w, x, y: integer(x, y, class_weights=w, reduction=reduction))
    expected = [np.log(2) * (reduction == "mean"), 0]
    np.testing.assert_allclose(jax.jit(step)(jnp.ones(2), x, labels), expected, atol=1e-5)


def test_float16_with_loss_scaling(implementation):
    x, y = BY_NAME["sigmoid"].draw((2, 300), jnp.float16)
    options = {"reduction": "sum", "normalizer": 2.0**28}
    function = partial(sigmoid, implementation=implementation, **options)
    _, slopes = value_and_gradient(function, x, y, cotangent=np.float32(2**24))
    assert_close(slopes, reference.sigmoid(wide(x), wide(y))[1] / 16, 2e-3)


@pytest.mark.parametrize("dtype", [np.float32, bool])
def test_sigmoid_keeps_its_relative_accuracy(dtype, implementation):
    x = np.tile(np.linspace(-80, 80, 4001, dtype=np.float32), (2, 1))
    y = np.broadcast_to([[0], [1]], x.shape).astype(dtype)
    found = value_and_gradient(partial(sigmoid, implementation=implementation), x, y)
    for actual, exact in zip(found, reference.sigmoid(wide(x), wide(y)), strict=True):
        assert (np.abs(wide(actual) / exact - 1) < np.where(np.abs(x) <= 10, 2e-6, 1e-5)).all()


def test_long_sums_do_not_drift():
    x = np.full(2**24, 0.3, np.float32)
    assert_close(sigmoid(x, 1, reduction="mean"), reference.softplus(-wide(x[0])), 2e-6)


@pytest.mark.parametrize(
    ("name", "optax_name", "options"),
    [
        ("sigmoid", "sigmoid_binary_cross_entropy", {}),
        ("focal", "sigmoid_focal_loss", {"alpha": 0.25, "gamma": 1.5}),
        ("kl", "kl_divergence", {"axis": None}),
        ("softmax", "softmax_cross_entropy", {"axis": (1, 2)}),
        ("integer", "softmax_cross_entropy_with_integer_labels", {}),
    ],
)
def test_an_optax_call_works_unchanged(name, optax_name, options):
    x, y = BY_NAME[name].draw((2, 3, 5))
    with jax.numpy_dtype_promotion("standard"):
        expected = jax.jit(partial(getattr(optax.losses, optax_name), **options))(x, y)
    assert_close(getattr(jaxloss, optax_name)(x, y, **options), expected)
