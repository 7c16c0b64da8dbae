"""The losses that include the last layer, against the dense loss in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from catalogue import assert_close, wide
from jax.test_util import check_grads

import jaxloss


def draw(examples, depth, classes, dtype, slots=4):
    rng = np.random.default_rng(9)
    layer = {
        "features": (rng.standard_normal((examples, depth)) / depth**0.5).astype(dtype),
        "kernel": rng.standard_normal((depth, classes)).astype(dtype),
        "bias": rng.normal(-2, 1, classes).astype(np.float32),
        "scale": np.float32(1.5),
    }
    indices = rng.integers(-1, classes, (examples, slots), dtype=np.int32)
    indices[0, :4], indices[-1] = [0, classes - 1, 0, -1], -1
    return layer, indices


def total(layer, indices, **options):
    labels = jaxloss.Positives(indices)
    return jaxloss.linear_sigmoid_cross_entropy(labels=labels, reduction="sum", **layer, **options)


def assert_matches_dense(layer, indices, implementation, **fixed):
    step = jax.value_and_grad(partial(total, implementation=implementation))
    value, gradients = jax.jit(step)(layer, indices, **fixed)
    expected, slopes = reference.linear(indices=indices, **jax.tree.map(wide, layer | fixed))
    assert_close(value, expected)
    for name, gradient in gradients.items():
        assert gradient.dtype == layer[name].dtype
        # Both factors of a gradient's matmul are rounded to the layer's dtype.
        assert_close(gradient, slopes[name], 4e-2 if layer["kernel"].itemsize == 2 else None)


SHAPES = [(5, 3, 7), (70, 100, 333), (130, 450, 200)]
LARGE = [(777, 128, 5003), (640, 256, 3072), (1100, 768, 9001), (4000, 300, 2000)]


@pytest.mark.parametrize("shape", SHAPES + LARGE, ids=str)
def test_value_and_all_gradients(shape, path, implementation):
    if shape in LARGE and path != "gpu":
        pytest.skip("sized for a GPU")
    rng = np.random.default_rng(10)
    fixed = {
        "weights": rng.random(shape[0], np.float32),
        "pos_weight": 4 * rng.random(shape[2], np.float32),
    }
    assert_matches_dense(*draw(*shape, jnp.bfloat16), implementation, **fixed)


def test_float32_with_a_scalar_bias_and_learned_weights():
    layer, indices = draw(9, 5, 300, np.float32)
    layer |= {"bias": np.float32(-1), "weights": np.arange(9.0, dtype=np.float32)}
    assert_matches_dense(layer | {"pos_weight": np.full(300, 2, np.float32)}, indices, None)


@pytest.mark.slow
def test_second_order_in_every_argument(x64, small_blocks):
    layer, indices = draw(3, 2, 600, np.float64)
    layer = jax.tree.map(wide, layer)
    check_grads(jax.jit(lambda layer: total(layer, indices)), (layer,), order=2)


def test_confident_correct_model_keeps_its_small_loss(implementation):
    features = np.eye(4, 8, dtype=jnp.bfloat16)
    kernel = (60 * np.eye(8, 70)).astype(jnp.bfloat16)
    layer = {"features": features, "kernel": kernel, "bias": np.full(70, -30, np.float32)}
    assert_matches_dense(layer, np.arange(4)[:, None], implementation)


def test_float32_follows_the_matmul_precision():
    layer, indices = draw(3, 2, 5, np.float32)

    def in_bfloat16(layer):
        with jax.default_matmul_precision("bfloat16"):
            return total(layer, indices)

    assert "HIGHEST" in jax.jit(jax.grad(total)).lower(layer, indices).as_text()
    assert "HIGHEST" not in jax.jit(jax.grad(jax.jit(in_bfloat16))).lower(layer).as_text()


def test_memory_does_not_grow_with_the_classes():
    def temporary_bytes(classes):
        layer = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), draw(1024, 8, classes, np.float32)[0]
        )
        step = jax.jit(jax.value_and_grad(total)).lower(layer, np.zeros((1024, 4), np.int32))
        return step.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(2**19) < 1.5 * temporary_bytes(2**17)


def test_memory_does_not_grow_with_a_vmap():
    layer, _ = draw(64, 8, 2**16, np.float32)

    def temporary_bytes(batch):
        def loss(features, indices):
            return total(layer | {"features": features}, indices)

        arrays = np.zeros((batch, 64, 8), np.float32), np.zeros((batch, 64, 4), np.int32)
        step = jax.jit(jax.vmap(jax.value_and_grad(loss))).lower(*arrays)
        return step.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(32) < 1.5 * temporary_bytes(2)


def test_siglip(implementation):
    layer, _ = draw(70, 16, 70, jnp.bfloat16)
    images, texts = layer["features"], layer["kernel"].T

    def loss(images, texts, scale, bias):
        return jaxloss.siglip_loss(
            images, texts, scale=scale, bias=bias, implementation=implementation
        )

    value, gradients = jax.jit(jax.value_and_grad(loss, range(4)))(images, texts, 3.0, -4.0)
    pairs = np.arange(70)[:, None]
    expected, slopes = reference.linear(wide(images), wide(texts).T, pairs, -4, 3, weights=1 / 70)
    assert_close(value, expected)
    slopes = slopes["features"], slopes["kernel"].T, slopes["scale"], slopes["bias"]
    for gradient, slope in zip(gradients, slopes, strict=True):
        assert_close(gradient, slope, 2e-2)


def test_clip(implementation):
    layer, _ = draw(70, 16, 70, jnp.bfloat16)
    images, texts = layer["features"], layer["kernel"].T

    def loss(images, texts, scale):
        return jaxloss.clip_loss(images, texts, scale=scale, implementation=implementation)

    value, gradients = jax.jit(jax.value_and_grad(loss, range(3)))(images, texts, 3.0)
    expected, slopes = reference.clip(wide(images), wide(texts), 3)
    assert_close(value, expected)
    for gradient, slope in zip(gradients, slopes, strict=True):
        assert_close(gradient, slope, 2e-2)


def test_clip_keeps_the_small_gradient_of_a_confident_model():
    pairs = np.eye(3, dtype=np.float32)
    value, slope = jax.value_and_grad(lambda s: jaxloss.clip_loss(pairs, pairs, scale=s))(30.0)
    assert_close(value, 2 * np.exp(-30.0))
    assert_close(slope, -2 * np.exp(-30.0))


@pytest.mark.parametrize("outlier", [[-1, 0], [0, 0]], ids=["overflow", "underflow"])
def test_clip_with_a_pair_that_the_common_shift_does_not_suit(outlier):
    angles = np.linspace(-0.3, 0.3, 6)
    texts = np.float32([np.cos(angles), np.sin(angles)]).T
    images = np.vstack([texts[:-1], np.float32([outlier])]) * (1 if any(outlier) else 1.5)
    texts[0] *= 3 if any(outlier) else 1
    step = jax.value_and_grad(lambda *pair: jaxloss.clip_loss(*pair, scale=100.0), (0, 1))
    value, gradients = step(images, texts)
    expected, slopes = reference.clip(wide(images), wide(texts), 100)
    assert_close(value, expected)
    for gradient, slope in zip(gradients, slopes, strict=False):
        assert_close(gradient, slope, 1e-4)


def test_clip_of_equal_pairs_shows_no_rounding_of_their_exponentials(implementation):
    pairs = np.full((70, 300), 0.25, jnp.bfloat16)
    assert_close(
        jaxloss.clip_loss(pairs, pairs, scale=1, implementation=implementation), np.log(70)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", [jaxloss.clip_loss, partial(jaxloss.siglip_loss, bias=-1.0)], ids=["clip", "siglip"]
)
def test_pairs_to_second_order_through_scan(function, x64):
    images, texts = np.random.default_rng(3).standard_normal((2, 1, 3, 2))

    def total(images, texts, scale):
        return jax.lax.map(lambda pair: function(*pair, scale=scale), (images, texts)).sum()

    check_grads(jax.jit(total), (images, texts, np.float64(1.5)), order=2)


@pytest.mark.parametrize("name", ["siglip", "clip"])
@pytest.mark.sampled(period=2)
def test_pairs_export_with_a_symbolic_batch(name):
    images, texts = np.random.default_rng(3).standard_normal((2, 5, 4), np.float32)
    function = partial(jaxloss.siglip_loss, bias=-1.0) if name == "siglip" else jaxloss.clip_loss
    pairs = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), 4), np.float32)
    step = jax.jit(jax.value_and_grad(partial(function, scale=2.0)))
    value, gradient = jax.export.export(step)(pairs, pairs).call(images, texts)
    expected, (slope, *_) = reference.clip(wide(images), wide(texts), 2)
    if name == "siglip":
        expected, slopes = reference.linear(
            wide(images), wide(texts).T, np.c_[:5], -1, 2, weights=0.2
        )
        slope = slopes["features"]
    assert_close(value, expected)
    assert_close(gradient, slope)


def test_one_feature_vector_is_a_batch_of_one():
    layer, indices = draw(1, 3, 7, np.float32)
    expected, _ = reference.linear(indices=indices, **jax.tree.map(wide, layer))
    layer["features"], labels = layer["features"][0], jaxloss.Positives(indices[0])
    assert_close(
        jaxloss.linear_sigmoid_cross_entropy(**layer, labels=labels, reduction="batchmean"),
        expected,
    )
