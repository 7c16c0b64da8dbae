"""What only a real GPU can show: sizes past 32 bits, repeatability, and mixed devices."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalogue import BY_NAME, assert_close, over, wide

import jaxloss
from jaxloss._backends import hardware
from jaxloss._core.backend import Target

pytestmark = pytest.mark.gpu


@pytest.fixture
def is_hopper():
    """An export's kernels need one. So do those of a layer with few classes."""
    return hardware.gpu_of(Target("cuda", hardware=tuple(jax.devices()))).has_wgmma


def step(loss, **options):
    return jax.jit(jax.value_and_grad(partial(loss.function, reduction="mean", **options)))


@pytest.mark.parametrize(
    ("name", "width", "choice"),
    [
        ("sigmoid", 131072, "mosaic_gpu"),
        ("integer", 131072, "mosaic_gpu"),
        ("positives", 131072, "xla"),
        ("integer", 131071, None),
    ],
)
def test_more_than_two_to_the_31_elements(name, width, choice):
    loss, repeats = BY_NAME[name], 8200
    x, y = loss.draw((2, width), jnp.bfloat16)
    y = y > 0.5 if y.dtype.kind == "f" else y
    tile = jax.jit(lambda array: jnp.tile(array, (repeats,) + (1,) * (array.ndim - 1)))
    value, gradient = step(loss, implementation=choice)(tile(x), tile(y))
    assert gradient.size > 2**31
    expected, slopes = loss.expected(x, y, "mean")
    assert_close(value, expected, 1e-5)
    assert_close(gradient[-2:], slopes(1 / repeats))


@over(["sigmoid", "integer"])
def test_vmap_over_more_than_65535(loss):
    x, y = loss.draw((70001, 259))
    values, gradients = jax.vmap(step(loss, implementation="mosaic_gpu"))(x, y)
    terms, slopes = loss.definition(wide(x), wide(y))
    assert_close(values, terms if loss.per_example else terms.mean(1))
    assert_close(gradients, slopes if loss.per_example else slopes / 259)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("sigmoid", (1021, 30011)),
        ("positives", (1021, 30011)),
        ("integer", (1021, 50257)),
        ("distillation", (509, 50257)),
        ("integer", (1000003, 21)),
        ("distillation", (300007, 32)),
        ("linear", (150001, 100)),
        ("linear", (150001, 320)),
        ("linear_integer", (150001, 100)),
        ("linear_integer", (150001, 512)),
        ("integer", (100003, 365)),
    ],
    ids=str,
)
def test_default_path_repeats_bitwise_and_takes_cpu_arrays(name, shape, is_hopper):
    function = step(BY_NAME[name])
    x, y = BY_NAME[name].draw(shape, jnp.bfloat16)
    on_gpu = jax.device_put((x, y))
    has_kernel = is_hopper or not BY_NAME[name].is_linear
    assert ("mosaic_gpu" in function.lower(*on_gpu).as_text()) == has_kernel
    first = function(*on_gpu)
    for _ in range(30):
        assert all(map(jnp.array_equal, function(*on_gpu), first))
    others = [function(*jax.device_put((x, y), jax.devices("cpu")[0]))]
    if is_hopper:  # An export is cut for any such GPU, so it may add in another order.
        exported = jax.export.export(step(BY_NAME[name], implementation="mosaic_gpu"))(*on_gpu)
        others.append(exported.call(*on_gpu))
    for value, gradient in others:
        assert_close(first[0], value)
        assert_close(first[1], wide(gradient), 2e-2)


@over(["sigmoid", "integer", "linear_integer"])
def test_kernels_run_under_explicit_axes(loss):
    x, y = loss.draw((8, 1031), implementation="mosaic_gpu")
    with jax.set_mesh(jax.make_mesh((1,), ("data",))):
        placed = jax.device_put((x, y), jax.P("data"))
        value, gradient = step(loss, implementation="mosaic_gpu")(*placed)
    expected, slopes = loss.expected(x, y, "mean")
    assert_close(value, expected)
    assert_close(gradient, slopes(np.ones(())))


def test_an_exported_head_of_two_blocks_keeps_its_results_and_its_memory(is_hopper):
    if not is_hopper:
        pytest.skip("needs a Hopper GPU")

    def loss(features, kernel, labels):
        return jaxloss.softmax_cross_entropy_with_integer_labels(
            jaxloss.LinearLogits(features, kernel),
            labels,
            reduction="mean",
            implementation="mosaic_gpu",
        )

    keys = jax.random.split(jax.random.key(0), 3)
    arrays = (
        jax.random.normal(keys[0], (16384, 512), jnp.bfloat16),
        jax.random.normal(keys[1], (512, 65536), jnp.bfloat16) / 16,
        jax.random.randint(keys[2], (16384,), 0, 65536),
    )
    function = jax.jit(jax.value_and_grad(loss, (0, 1)))
    exported = jax.jit(jax.export.export(function)(*arrays).call).lower(*arrays).compile()
    assert exported.memory_analysis().temp_size_in_bytes < 1.5 * 2**30
    pairs = map(jax.tree.leaves, (exported(*arrays), function(*arrays)))
    for found, expected in zip(*pairs, strict=True):
        assert np.linalg.norm(wide(found) - wide(expected)) < 1e-3 * np.linalg.norm(wide(expected))
