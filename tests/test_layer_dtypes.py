"""Layers in float32, float16 and mixed precision, on the inputs that float16's range finds hard."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from catalogue import wide

import jaxloss
from jaxloss._backends.head import plan

F32, F16, BF16 = np.float32, np.float16, jnp.bfloat16
CAP, SMOOTHING = 20.0, 0.1

on_every_engine = pytest.mark.parametrize(
    ("path", "implementation"),
    [
        ("xla-of-a-gpu", "xla"),
        pytest.param("interpreted", "mosaic_gpu", marks=pytest.mark.slow),
        pytest.param("gpu", "xla", marks=pytest.mark.gpu),
        pytest.param("gpu", "mosaic_gpu", marks=pytest.mark.gpu),
    ],
    indirect=["path"],
)


@pytest.fixture(autouse=True)
def default_precision(engine_on_a_gpu):
    with jax.default_matmul_precision("default"):
        yield


@dataclasses.dataclass
class Layer:
    features: np.ndarray
    kernel: np.ndarray
    bias: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


def hard_layer(kind, examples=96, depth=72, classes=300):
    rng = np.random.default_rng(4)
    h, w = rng.standard_normal((examples, depth)), rng.standard_normal((depth, classes))
    w *= 2 / depth**0.5
    bias, weights = rng.normal(-1, 1, classes), rng.uniform(0.5, 2, examples)
    labels = rng.integers(20, classes, examples)

    def spanning(count):
        return rng.permutation(np.geomspace(1e-6, 1, count))

    match kind:
        case "outlier channel":
            h[:, 3] *= 1000
            w[3] /= 300
        case "spanning examples and classes":
            h, w = h * spanning(examples)[:, None], w * spanning(classes)
        case "spanning channels":
            h, w = h * spanning(depth), w * spanning(depth)[:, None]
        case "opposed channels":
            h, w = h / (factors := 1e3 * spanning(depth) ** 2), w * factors[:, None]
        case "spanning weights":  # The rare classes are common only in the lightest rows.
            weights *= np.geomspace(1e-18, 1, examples)
            h[:, 0], w[0, :20] = np.arange(examples) >= 8, -40
        case "confident":
            h[:8] += w[:, labels[:8]].T * np.linspace(3, 14, 8)[:, None]
        case "confident and wrong":
            h[:8] += w[:, :8].T * np.linspace(3, 14, 8)[:, None]
        case "rare classes":
            bias[:20] -= np.linspace(10, 60, 20)
    return Layer(*(np.float32(x) for x in (h, w, bias)), labels, np.float32(weights))


def in_tensor_float(array):
    mantissa, exponent = np.frexp(array)
    return np.ldexp(np.round(mantissa * 2**11), exponent - 11)


def definition(use, logits, labels):
    """The terms and their slopes. Neither subtracts from 1, so both hold for confident rows."""
    is_label = np.arange(logits.shape[1]) == labels[:, None]
    if use == "sigmoid":
        terms, slopes = reference.sigmoid(logits, is_label)
        return terms.sum(1), slopes
    if use == "capped and smoothed":
        ratio = np.tanh(logits / CAP)
        terms, slopes = reference.softmax_integer(CAP * ratio, labels, label_smoothing=SMOOTHING)
        return terms, slopes * (1 - ratio**2)
    t = logits - logits.max(1, keepdims=True)
    log_p = t - np.log1p(np.exp(t).sum(1, keepdims=True, where=t < 0))
    p = np.exp(log_p)
    if use == "entropy":
        entropy = -(p * log_p).sum(1, keepdims=True)
        return entropy[:, 0], -p * (log_p + entropy)
    return -log_p[is_label], np.where(is_label, np.expm1(log_p), p)


def expected(use, layer, rounded=lambda array: array):
    """In float64, with each factor of each matmul `rounded`."""
    h, w = rounded(wide(layer.features)), rounded(wide(layer.kernel))
    terms, slopes = definition(use, h @ w + wide(layer.bias), layer.labels)
    slopes = rounded(slopes * layer.weights[:, None])
    return terms, slopes @ w.T, h.T @ slopes, slopes.sum(0)


def found(use, layer, implementation, loss_scale=None, is_tied=False):
    """With a `loss_scale` the loss is a scalar, and otherwise the caller adds up its terms."""

    def total(features, kernel, bias):
        kernel = kernel.T if is_tied else kernel
        logits, labels = jaxloss.LinearLogits(features, kernel, bias=bias), layer.labels
        given = {"implementation": implementation, "weights": layer.weights}
        given["reduction"] = "none" if loss_scale is None else "sum"
        if use == "sigmoid":
            given |= {"reduction": "sum", "weights": layer.weights[:, None]}
            positives, axis = jaxloss.Positives(labels[:, None]), None if loss_scale else -1
            terms = jaxloss.sigmoid_binary_cross_entropy(logits, positives, axis=axis, **given)
        elif use == "entropy":
            given["statistics"] = ("entropy",)
            terms, _ = jaxloss.token_loss(lambda stats: stats["entropy"], logits, labels, **given)
        else:
            if use == "capped and smoothed":
                logits = dataclasses.replace(logits, softcap=CAP)
                given["label_smoothing"] = SMOOTHING
            terms = jaxloss.softmax_cross_entropy_with_integer_labels(logits, labels, **given)
        return (loss_scale or 1) * terms.sum(), terms

    step = jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))
    kernel = layer.kernel.T if is_tied else layer.kernel
    (features, kernel, bias), terms = step(layer.features, kernel, layer.bias)
    return terms / layer.weights, features, kernel.T if is_tied else kernel, bias


def errors(array, exact):
    """Relative: in norm, and in the worst row and column."""
    axes, norm = (None, 0, 1) if exact.ndim == 2 else (None,), np.linalg.norm
    return np.array([np.max(norm(wide(array) - exact, axis=a) / norm(exact, axis=a)) for a in axes])


def assert_as_accurate_as_tensor_float(results, use, layer):
    references = expected(use, layer), expected(use, layer, in_tensor_float)
    names = "terms", "features", "kernel", "bias"
    for name, result, exact, rounded in zip(names, results, *references, strict=True):
        np.testing.assert_array_less(
            errors(result, exact), 1.5 * errors(rounded, exact) + 2e-7, name
        )


@on_every_engine
@pytest.mark.parametrize(
    ("use", "kind"),
    [
        ("labels", "rare classes"),
        ("entropy", "confident and wrong"),
        ("labels", "opposed channels"),
        *(
            pytest.param(use, kind, marks=pytest.mark.slow)
            for use, kind in [
                ("labels", "outlier channel"),
                ("labels", "spanning examples and classes"),
                ("labels", "spanning channels"),
                ("labels", "spanning weights"),
                ("labels", "confident"),
                ("labels", "confident and wrong"),
                ("entropy", "confident"),
                ("entropy", "rare classes"),
                ("capped and smoothed", "outlier channel"),
            ]
        ),
    ],
)
@pytest.mark.sampled(period=3)
def test_float32_is_as_accurate_as_tensor_float(use, kind, implementation):
    layer = hard_layer(kind)
    assert_as_accurate_as_tensor_float(found(use, layer, implementation), use, layer)


@pytest.mark.parametrize(
    "path", ["interpreted", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("kind", ["rare classes", "spanning weights"])
@pytest.mark.slow
def test_a_sigmoid_in_float32_is_as_accurate_as_tensor_float(kind, implementation):
    layer = hard_layer(kind)
    assert_as_accurate_as_tensor_float(found("sigmoid", layer, implementation), "sigmoid", layer)


@on_every_engine
@pytest.mark.parametrize("is_tied", [pytest.param(False, marks=pytest.mark.slow), True])
def test_each_block_repairs_its_own_rare_classes(is_tied, implementation, small_blocks):
    layer = hard_layer("rare classes", examples=300, depth=200, classes=130)
    results = found("labels", layer, implementation, is_tied=is_tied)
    assert_as_accurate_as_tensor_float(results, "labels", layer)


@on_every_engine
@pytest.mark.parametrize(
    "dtypes", [(BF16, F32), pytest.param((F32, BF16), marks=pytest.mark.slow)], ids=str
)
def test_beside_bfloat16_the_logits_keep_their_accuracy(dtypes, implementation):
    layer = hard_layer("outlier channel")
    layer.features, layer.kernel = layer.features.astype(dtypes[0]), layer.kernel.astype(dtypes[1])
    terms, *gradients = found("labels", layer, implementation)
    exact, rounded = expected("labels", layer), expected("labels", layer, in_tensor_float)
    assert errors(terms, exact[0]) < 1.05 * errors(rounded[0], exact[0])
    for gradient, right in zip(gradients, exact[1:], strict=True):
        assert errors(gradient, right)[0] < 4e-3


@pytest.mark.parametrize(
    "path", ["xla-of-a-gpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("way", ["engine", "plain", "short"])
def test_beside_bfloat16_what_all_classes_share_is_not_rounded(way, path, monkeypatch):
    monkeypatch.setattr(plan, "suits_xla_engine", lambda problem: way == "engine")
    layer = hard_layer("outlier channel", plan.MIN_CONVERTED - (way == "short"))
    layer.kernel[3] -= 0.3
    layer.features = layer.features.astype(BF16)
    exact, rounded = expected("labels", layer), expected("labels", layer, in_tensor_float)
    assert errors(found("labels", layer, "xla")[0], exact[0]) < 0.1 * errors(rounded[0], exact[0])


@on_every_engine
@pytest.mark.parametrize("loss_scale", [pytest.param(1, marks=pytest.mark.slow), 2**16])
@pytest.mark.parametrize("examples", [96, 1100], ids=["late", "early"])
@pytest.mark.parametrize("is_plain", [False, True], ids=["engine", "plain"])
@pytest.mark.sampled(period=3)
def test_float16_gives_the_float32_gradients_at_any_loss_scale(
    is_plain, examples, loss_scale, implementation, monkeypatch
):
    monkeypatch.setattr(plan, "suits_xla_engine", lambda problem: not is_plain)
    if examples > plan.MIN_WIDENED:  # With room for its block, the gradient would wait.
        monkeypatch.setattr(plan, "kept_bytes", lambda problem: 0)
    check_float16(examples, loss_scale, implementation)


@pytest.mark.parametrize("path", ["xla-of-a-gpu"], indirect=True)
@pytest.mark.parametrize("examples", [1000, 20000])
def test_a_kernels_gradient_underflows_by_less_than_a_step(examples, path, monkeypatch):
    """The gradient waits for a kept block, but then the plain computation turns out faster."""
    monkeypatch.setattr(plan, "suits_xla_engine", lambda problem: problem.platform is None)
    check_float16(examples, 2**16, "xla", slice(1, 2))


def check_float16(examples, loss_scale, implementation, parts=slice(None)):
    layer = hard_layer("rare classes", examples, 24, 130)
    layer.features, layer.kernel, layer.bias = map(F16, (layer.features, layer.kernel, layer.bias))
    layer.weights /= examples
    _, *gradients = found("labels", layer, implementation, loss_scale)
    for gradient, exact in zip(gradients[parts], expected("labels", layer)[1:][parts], strict=True):
        assert gradient.dtype == F16
        # One step of float16, at the size of each class's or example's gradient.
        size = np.abs(exact).max(int(exact.shape == layer.features.shape), keepdims=True)
        np.testing.assert_array_less(
            np.abs(wide(gradient) - loss_scale * exact),
            np.broadcast_to(2.0**-10 * loss_scale * size + 2.0**-24, exact.shape),
        )


@pytest.mark.parametrize("path", ["xla-of-a-gpu"], indirect=True)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=["float32", "bfloat16"])
@pytest.mark.sampled(period=2)
def test_a_label_just_short_of_a_second_sweep_keeps_a_tiny_gradient(dtype, path):
    layer = hard_layer("plain")
    layer.features, layer.kernel = layer.features.astype(dtype), layer.kernel.astype(dtype)
    layer.labels[:], layer.bias[0] = 0, -40
    layer.weights *= F32(1e-12)
    logits = wide(layer.features) @ wide(layer.kernel) + layer.bias
    assert ((rise := logits.max(1) - logits[:, 0]) > 47).any() and (rise < 50).mean() > 0.9
    for result, exact in zip(found("labels", layer, "xla"), expected("labels", layer), strict=True):
        assert errors(result, exact)[0] < 4e-3


@pytest.mark.parametrize("path", ["xla-of-a-gpu"], indirect=True)
@pytest.mark.parametrize("cause", ["highest", "no TensorFloat-32"])
def test_float32_stays_float32_where_jax_would_keep_it(cause, pretend_gpu):
    layer = hard_layer("plain")
    pretend_gpu(capability=(9, 0) if cause == "highest" else (7, 5))
    with jax.default_matmul_precision("highest" if cause == "highest" else "default"):
        results = found("labels", layer, "xla")
    for result, exact in zip(results, expected("labels", layer), strict=True):
        assert errors(result, exact).max() < 1e-5


def check_an_infinite_entry(dtype, implementation):
    layer = hard_layer("plain")
    layer.features[:, 0], layer.kernel[0, 0] = 1, -1e4
    layer.features = layer.features.astype(dtype)
    right = expected("labels", layer)[0]
    layer.kernel[0, 0] = -np.inf
    assert errors(found("labels", layer, implementation)[0], right) < 1e-3


@on_every_engine
def test_an_infinite_entry_of_the_kernel_leaves_the_other_classes_alone(implementation):
    check_an_infinite_entry(F32, implementation)


@pytest.mark.parametrize(
    "path", ["xla-of-a-gpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
def test_a_split_matmul_keeps_an_infinite_entry(path, monkeypatch):
    monkeypatch.setattr(plan, "suits_xla_engine", lambda problem: False)
    check_an_infinite_entry(BF16, "xla")
