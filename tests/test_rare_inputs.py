"""Inputs that once gave a plausible wrong number, NaN or a crash, and their relatives."""

import os
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from catalogue import BY_NAME, assert_close, value_and_gradient, wide
from scipy.special import xlogy

import jaxloss
from jaxloss import LinearLogits, Positives, SparseLabels
from jaxloss import sigmoid_binary_cross_entropy as sigmoid
from jaxloss import softmax_cross_entropy as softmax
from jaxloss import softmax_cross_entropy_with_integer_labels as integer
from jaxloss._backends import hardware
from jaxloss._core.backend import Target

BF16, INF = jnp.bfloat16, np.inf
X = np.float32([[1, 2, 3]])
on_the_tensor_cores = pytest.mark.parametrize("depth", [1, 450], ids="depth-{}".format)


def layer_of(logits, depth=1, **parts):
    """A layer with these logits, which bfloat16 must hold, in each of two examples."""
    kernel = jnp.pad(jnp.asarray(logits, BF16)[None], [(0, depth - 1), (0, 0)])
    return LinearLogits(jnp.ones((2, depth), BF16), kernel, **parts)


@on_the_tensor_cores
@pytest.mark.parametrize(
    ("function", "definition", "option"),
    [
        (integer, reference.softmax_integer, "label_smoothing"),
        (integer, reference.softmax_integer, "z_loss"),
        (jaxloss.softmax_focal_loss, reference.softmax_focal, "gamma"),
    ],
    ids=["label_smoothing", "z_loss", "gamma"],
)
@pytest.mark.sampled
def test_vmap_over_an_option(function, definition, option, depth, implementation, small_blocks):
    logits, settings = np.float32([3, 0, 1, -1]), np.float32([0.1, 0.2])

    def mean(logits, setting):
        options = {option: setting, "reduction": "mean", "implementation": implementation}
        return function(layer_of(logits, depth), [0, 0], **options)

    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(mean), (None, 0)))(logits, settings)
    for setting, value, gradient in zip(settings, values, gradients, strict=True):
        term, slope = definition(wide(logits), np.array(0), **{option: wide(setting)})
        assert_close(value, term)
        assert_close(gradient, slope, 1e-2)


def test_vmap_over_smoothing_at_full_size():
    logits = LinearLogits(jnp.ones((64, 1)), jnp.zeros((1, 32768)).at[0, 0].set(20.0))
    mean = partial(integer, logits, np.zeros(64, int), reduction="mean")
    assert_close(jax.vmap(lambda s: mean(label_smoothing=s))(np.float32([0.1, 0.2])), [2, 4])


def test_a_mask_that_optax_reads_otherwise_needs_the_full_rank():
    log_q, p = np.log([[0.5, 0.5], [0.9, 0.1]]), np.array([[0.2, 0.8], [0.6, 0.4]])
    mask, terms = np.array([True, False]), xlogy(p, p) - p * log_q
    with pytest.raises(ValueError, match=r"where\[:, None\] to mask examples, or where\[None, :\]"):
        jaxloss.kl_divergence(log_q, p, where=mask)
    with pytest.raises(ValueError, match=r"where\[:, :, None\] .* where\[None, :, :\]"):
        jaxloss.kl_divergence(log_q[None], p[None], where=mask[None])
    assert_close(jaxloss.kl_divergence(log_q, p, where=mask[:, None]), mask * terms.sum(1))
    assert_close(jaxloss.kl_divergence(log_q, p, where=mask[None, :]), terms[:, 0])
    # In these, only one reading fits, or the two agree.
    assert_close(jaxloss.kl_divergence(log_q[:, :1], p[:, :1], where=mask), mask * terms[:, 0])
    assert_close(jaxloss.kl_divergence(log_q, p, axis=0, where=mask), mask * terms.sum(0))


def test_a_mask_that_the_kernel_would_copy_past_32_bits_takes_xla(pretend_gpu):
    def text(examples, **options):
        shapes = [
            ((examples, 2, 50257), BF16),
            ((examples, 2), np.int32),
            ((examples, 1, 50257), bool),
        ]
        step = jax.jit(
            jax.grad(lambda x, y, w: integer(x, y, where=w, reduction="mean", **options))
        )
        traced = step.trace(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    assert "mosaic_gpu" in text(5300)
    assert "mosaic_gpu" not in text(5400)
    with pytest.raises(ValueError, match="index in 32 bits"):
        text(8192, implementation="mosaic_gpu")


@pytest.mark.parametrize(
    "function", [jaxloss.clip_loss, partial(jaxloss.siglip_loss, bias=0.0)], ids=["clip", "siglip"]
)
@pytest.mark.sampled(period=2)
def test_a_setting_holds_in_a_rule_that_is_traced_later(function):
    pairs = np.eye(4, dtype=np.float32) + 0.25

    def under(setting, dtype, images):
        with setting():
            return function(images.astype(dtype), pairs, scale=2.0).astype(np.float32)

    precise = jax.jit(partial(under, partial(jax.default_matmul_precision, "highest"), np.float32))
    with jax.default_matmul_precision("default"):
        lines = jax.jit(jax.grad(precise)).lower(pairs).as_text().splitlines()
    assert {"HIGHEST" in line for line in lines if "dot_general" in line} == {True}
    widened = jax.jit(partial(under, jax.enable_x64, np.float64))
    with jax.numpy_dtype_promotion("standard"):
        assert_close(jax.grad(widened)(pairs), jax.grad(precise)(pairs))


@pytest.mark.parametrize("form", ["dense", "weighted", "sparse", "probabilities"])
@pytest.mark.sampled(period=2)
def test_the_slack_below_zero_follows_the_positive_labels(form, implementation):
    labels = np.float32(
        [[0, -0.005, 0], [0.5, -0.005, 0], [1, -0.005, 0], [9, -0.01, 0], [0, 0, 0]]
    )
    x, indices = np.tile(X, (5, 1)), np.tile(np.arange(3), (5, 1))
    loss = partial(softmax, implementation=implementation)
    function = {
        "dense": loss,
        "weighted": lambda x, y: loss(x, y, class_weights=[1e3] * 3, weights=1e-3),
        "sparse": lambda x, y: loss(x, SparseLabels(indices, y)),
        "probabilities": lambda x, y: jaxloss.categorical_cross_entropy(jax.nn.softmax(x), y),
    }[form]
    is_valid = np.array([False, False, True, False, True])
    expected = reference.softmax_dense(wide(x), wide(labels.clip(0)))
    for found, right in zip(value_and_gradient(function, x, labels), expected, strict=True):
        assert np.isnan(found[~is_valid]).all()
        assert_close(found[is_valid], right[is_valid])
    if implementation == "xla":
        with pytest.raises(ValueError, match=r"at least 0, but holds -0.00.* as weights="):
            function(x, labels)


@on_the_tensor_cores
@pytest.mark.parametrize("cap", [3, 30, 1e3, 1e6, 1e9, 3e38, INF])
def test_a_large_cap_changes_nothing(cap, depth, implementation):
    logits = np.float32([10, -7.5, 0.25, 9, 1])
    capped = logits if cap == INF else cap * np.tanh(wide(logits) / cap)
    loss = jax.jit(partial(integer, implementation=implementation))
    found = loss(layer_of(logits, depth, softcap=np.float32(cap)), np.array([1, 3]))
    expected = reference.softmax_integer(np.stack([capped] * 2), np.array([1, 3]))[0]
    np.testing.assert_allclose(found, expected, atol=6e-6)


@pytest.mark.parametrize("depth", [None, 1, 450], ids="depth-{}".format)
@pytest.mark.sampled(period=2)
def test_a_small_entropy_is_accurate_whatever_the_label(depth, implementation, small_blocks):
    logits, labels = np.full(2200, -8192, np.float32), np.array([1, 2100])
    logits[[1, 700, 2100]] = 0, 1, 24

    def entropy(logits):
        given = layer_of(logits, depth) if depth else jnp.stack([logits] * 2)
        options = {"statistics": ("entropy",), "implementation": implementation}
        return integer(given, labels, **options)[1]["entropy"]

    tail = np.exp([-24.0, -23.0])
    value, pull_back = jax.vjp(jax.jit(entropy), logits)
    np.testing.assert_allclose(value, [tail @ [25, 24]] * 2, rtol=2e-5)
    slopes = tail * [24, 23]
    (gradient,) = pull_back(np.float32([1, 0]))
    np.testing.assert_allclose(gradient[np.array([1, 700, 2100])], [*slopes, -slopes.sum()], 1e-2)
    logits[300] = 24  # A tie for the peak.
    np.testing.assert_allclose(jax.jit(entropy)(logits), [np.log(2)] * 2, rtol=2e-5)


@pytest.mark.parametrize(
    ("name", "edges"),
    [
        ("sigmoid", {"pos_weight": [0], "label_smoothing": [0, 1]}),
        ("focal", {"alpha": [0, 1], "gamma": [0]}),
        ("asymmetric", {"margin": [0, 1], "gamma_positive": [0], "gamma_negative": [0]}),
        ("integer", {"label_smoothing": [0, 1], "z_loss": [0]}),
        ("softmax", {"label_smoothing": [0, 1]}),
        ("softmax_focal", {"gamma": [0]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_slope_at_the_edge_of_a_domain_is_that_from_inside(name, edges):
    loss = BY_NAME[name]
    x, y = loss.draw((3, 4))
    for option, values in edges.items():
        slope = jax.jit(
            jax.grad(lambda v, k=option: loss.function(x, y, reduction="sum", **{k: v}))
        )
        for edge in values:
            step = 1e-9 if edge == 0 else -1e-9
            at, inside = (
                loss.definition(wide(x), wide(y), **{option: edge + s})[0] for s in (0, step)
            )
            np.testing.assert_allclose(slope(float(edge)), (inside - at).sum() / step, 1e-3, 1e-5)


def test_a_prediction_past_two_to_the_24(implementation, path):
    if path == "interpreted":
        pytest.skip("sized for a GPU")
    peak = 2**24 + 1

    @jax.jit
    def prediction():
        kernel = (jnp.arange(peak + 255) == peak).astype(BF16)[None]
        options = {"statistics": ("prediction",), "implementation": implementation}
        return integer(LinearLogits(jnp.ones((1, 1), BF16), kernel), [0], **options)[1]

    assert prediction()["prediction"] == peak


@pytest.mark.parametrize("reduction", ["sum", "weighted_mean"])
@pytest.mark.parametrize("form", ["dense", "sparse", "indices", "layer"])
@pytest.mark.sampled
def test_an_infinite_weight_on_a_class_that_never_occurs(form, reduction, implementation, request):
    def loss(x, smoothing):
        options = {"class_weights": [2, INF], "label_smoothing": smoothing, "reduction": reduction}
        options |= {"weights": 0.5, "implementation": implementation}
        if form in ("dense", "sparse"):
            labels = [[1, 0]] * 2
            labels = labels if form == "dense" else SparseLabels([[0, 1]] * 2, labels)
            return softmax(jnp.stack([x, x]), labels, **options)
        return integer(layer_of(x) if form == "layer" else jnp.stack([x, x]), [0, 0], **options)

    if form == "layer":
        request.getfixturevalue("small_blocks")
    value, gradient = jax.jit(jax.value_and_grad(loss))(np.float32([1, 0]), 0.0)
    factor = 2 if reduction == "sum" else 1
    assert_close(value, factor * np.logaddexp(0, -1))
    assert_close(gradient, factor / (1 + np.e) * np.array([-1, 1]), 1e-2)


@pytest.mark.parametrize(
    "labels", [[[1.0, 0, 0]], [[True, False, False]], Positives([[0]])], ids=repr
)
def test_an_infinite_pos_weight_on_a_class_that_never_occurs(labels, implementation):
    loss = partial(sigmoid, labels=labels, pos_weight=[2, INF, 1], implementation=implementation)
    expected = reference.sigmoid(wide(X), np.eye(1, 3), 2)
    for found, right in zip(value_and_gradient(loss, X), expected, strict=True):
        assert_close(found, right)


@pytest.mark.parametrize("name", ["softmax_kl", "softmax_js"])
@pytest.mark.parametrize("padding", ["mask", "-inf"])
@pytest.mark.sampled
def test_curvature_in_the_temperature_ignores_padded_classes(name, padding):
    last, where = (2.0, [True, True, False]) if padding == "mask" else (-INF, None)
    loss = partial(getattr(jaxloss, f"{name}_divergence"), [1, 0, last], [0, 2, last], where=where)
    exact = partial(getattr(reference, name), np.array([1.0, 0]), np.array([0.0, 2]))
    below, at, above = (exact(temperature=t)[0] for t in (1 - 1e-4, 1, 1 + 1e-4))
    slope = jax.grad(lambda t: loss(temperature=t))
    for curvature in (jax.jacfwd(slope), jax.grad(slope)):
        assert_close(jax.jit(curvature)(1.0), (below - 2 * at + above) / 1e-8)


def test_the_slope_in_a_cap_that_holds_an_infinite_bias():
    def loss(cap):
        return integer(layer_of([1, 0], bias=[0, -INF], softcap=cap), [0, 0], reduction="mean")

    below, above = (np.logaddexp(0, -c - c * np.tanh(1 / c)) for c in (2 - 1e-6, 2 + 1e-6))
    assert_close(jax.jit(jax.grad(loss))(2.0), (above - below) / 2e-6)


def test_a_matmul_precision_of_float16():
    # On a CPU, JAX 0.11 cannot sum float16 products in float32.
    precision = "F16_F16_F32" if jax.__version_info__ >= (0, 12) else "F16_F16_F16"

    def mean(kernel):
        with jax.default_matmul_precision(precision):
            logits = LinearLogits(jnp.ones((128, 1)), kernel)
            return integer(logits, np.ones(128, int), reduction="mean")

    kernel = np.float32(20 * np.eye(1, 32768))
    expected = reference.softmax_integer(wide(kernel), np.array([1]))[1]
    np.testing.assert_allclose(jax.jit(jax.grad(mean))(kernel), expected, atol=1e-3)


@pytest.mark.parametrize("is_layer", [False, True])
@pytest.mark.parametrize("kind", [Positives, SparseLabels])
def test_our_records_and_a_symbolic_slot_count_survive_a_stored_export(kind, is_layer):
    indices, values = np.int32([[2, -1, 0]]), np.float32([[0.25, 0.5, 0.75]])
    labels = kind(indices) if kind is Positives else kind(indices, values)
    logits = LinearLogits(X[:, :1], X, scale=np.float32(1)) if is_layer else X
    slots = jax.export.symbolic_shape("1, k")
    step = jax.grad(partial(sigmoid if kind is Positives else softmax, reduction="sum"))
    types = jax.tree.map(lambda array: jax.ShapeDtypeStruct(slots, array.dtype), labels)
    stored = jax.export.export(jax.jit(step))(logits, types).serialize()
    found = jax.export.deserialize(stored).call(logits, labels)
    if kind is Positives:
        expected = reference.sigmoid(wide(X), reference.dense(indices, 3))[1]
    else:
        expected = reference.softmax_dense(wide(X), reference.spread(indices, values, 3))[1]
    assert_close(found.kernel if is_layer else found, expected)


def test_a_gpu_that_is_not_nvidias_is_unknown():
    device = SimpleNamespace(platform="gpu", compute_capability="gfx942")
    assert hardware.gpu_of(Target("other", hardware=(device,))) is None


PROGRAMS = """
import hashlib, jax, jax.numpy as jnp, jaxloss
from jaxloss._backends import hardware
hardware.gpu_of = lambda target: hardware.ANY_HOPPER
shapes = dict(features=(4096, 64), kernel=(64, 32700), bias=(32700,), scale=())
layer = jaxloss.LinearLogits(**{k: jax.ShapeDtypeStruct(v, "bfloat16") for k, v in shapes.items()})
labels, real = jax.ShapeDtypeStruct((4096,), "int32"), jax.ShapeDtypeStruct((1, 32700), "int32")

def total(layer, teacher, y, real):
    options = dict(where=real, weights=y[:, None], reduction="mean")
    return (
        jaxloss.sigmoid_binary_cross_entropy(layer, jaxloss.Positives(y[:, None]), **options)
        + jaxloss.softmax_kl_divergence(layer, teacher, **options)
        + jaxloss.softmax_cross_entropy_with_integer_labels(
            layer, y, class_weights=real[0], label_smoothing=0.1, ignore_index=0, **options
        )
    )

traced = jax.jit(jax.grad(total, (0, 1))).trace(layer, layer, labels, real)
for platform in "cpu", "cuda":
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    print(hashlib.sha256(text.encode()).hexdigest())
"""


@pytest.mark.slow
def test_the_program_is_the_same_in_every_process():
    def hashes(seed):
        environment = os.environ | {"PYTHONHASHSEED": seed, "JAX_PLATFORMS": "cpu"}
        return subprocess.check_output([sys.executable, "-c", PROGRAMS], env=environment)

    assert len(set(map(hashes, "123"))) == 1
