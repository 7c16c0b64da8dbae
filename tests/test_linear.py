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
        # The logits' slopes are rounded to the layer's dtype before the matmuls.
        assert_close(gradient, slopes[name], 2e-2 if layer["kernel"].itemsize == 2 else None)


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


@pytest.mark.parametrize("depth", [8, 264])
def test_chunks_that_overlap_count_each_class_once(depth, implementation, monkeypatch):
    monkeypatch.setattr("jaxloss._backends.chunked._CPU_BLOCK_BYTES", 1)
    if implementation == "mosaic_gpu":
        monkeypatch.setattr("jaxloss._backends.mosaic_gpu.tensor_cores._BLOCK_BYTES", 1)
    layer, indices = draw(6, depth, 301, jnp.bfloat16, slots=40)
    assert_matches_dense(layer, indices, implementation)


def test_float32_with_a_scalar_bias_and_learned_weights():
    layer, indices = draw(9, 5, 300, np.float32)
    layer |= {"bias": np.float32(-1), "weights": np.arange(9.0, dtype=np.float32)}
    assert_matches_dense(layer | {"pos_weight": np.full(300, 2, np.float32)}, indices, None)


@pytest.mark.slow
def test_second_order_in_every_argument(x64, monkeypatch):
    monkeypatch.setattr("jaxloss._backends.chunked._CPU_BLOCK_BYTES", 1)
    layer, indices = draw(3, 2, 130, np.float64)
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


@pytest.mark.parametrize("depth", [128, 768])
def test_lowers_for_cuda(depth, pretend_gpu):
    layer, indices = draw(200, depth, 333, jnp.bfloat16)
    step = jax.jit(jax.value_and_grad(partial(total, pos_weight=2.0, implementation="mosaic_gpu")))
    assert "mosaic_gpu" in step.trace(layer, indices).lower(lowering_platforms=("cuda",)).as_text()
