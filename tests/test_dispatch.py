"""When a kernel runs, when XLA does, and what a forced choice says if it cannot."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalogue import BY_NAME, assert_close, over
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxloss
from jaxloss import _hardware

LARGE = (8192, 4096)
KERNELS = ["sigmoid", "positives", "integer", "linear"]


def abstract(loss, shape, dtype=jnp.bfloat16, mesh=None):
    _, y = loss.draw((1, 2))
    label_shape = shape if y.dtype.kind == "f" else shape[:-1] + y.shape[1:]
    sharding = mesh and NamedSharding(mesh, P("data"))
    return [
        jax.ShapeDtypeStruct(s, d, sharding=sharding)
        for s, d in [(shape, dtype), (label_shape, y.dtype)]
    ]


def step(loss, **options):
    return jax.value_and_grad(partial(loss.function, reduction="mean", **options))


def lowered(function, *arguments, platform="cuda"):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


@pytest.fixture
def one_hopper(pretend_gpu):
    yield
    jax.clear_caches()  # Traces made here assumed other hardware.


def test_import_is_light():
    code = "import sys, jaxloss; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "jaxloss" in modules.stdout.split()
    assert not [
        name
        for name in modules.stdout.split()
        if any(w in name for w in ("flax", "optax", "pallas"))
    ]


@over(KERNELS)
def test_default_takes_the_kernel_for_large_input_on_cuda(loss, one_hopper):
    shape = (2**18, 64) if loss.name == "linear" else LARGE
    assert "mosaic_gpu" in lowered(step(loss), *abstract(loss, shape))
    assert "mosaic_gpu" not in lowered(step(loss), *abstract(loss, (32, 10)))
    assert "mosaic_gpu" not in lowered(step(loss, implementation="xla"), *abstract(loss, shape))
    for platform in ("cpu", "tpu"):
        assert "mosaic_gpu" not in lowered(step(loss), *abstract(loss, shape), platform=platform)


@pytest.mark.parametrize(
    ("shape", "takes_kernel"), [((2**19, 10), True), ((2**17, 150), True), ((2**17, 500), False)]
)
def test_default_takes_the_kernel_for_many_short_rows(shape, takes_kernel, one_hopper):
    loss = BY_NAME["integer"]
    assert ("mosaic_gpu" in lowered(step(loss), *abstract(loss, shape))) == takes_kernel
    mesh = jax.make_mesh((8,), ("data",))
    sharded = abstract(loss, (8 * shape[0], shape[1]), mesh=mesh)
    assert ("mosaic_gpu" in lowered(step(loss), *sharded)) == takes_kernel


@pytest.mark.parametrize(
    ("dtype", "has_gradient", "takes_kernel"),
    [(jnp.bfloat16, True, True), (jnp.bfloat16, False, False), (jnp.float32, True, False)],
)
def test_a_full_mask_leaves_the_kernel_half_precision_gradients(
    dtype, has_gradient, takes_kernel, one_hopper
):
    def mean(x, y):
        return jaxloss.sigmoid_binary_cross_entropy(x, y, where=y > 0, reduction="mean")

    function = jax.value_and_grad(mean) if has_gradient else mean
    arguments = abstract(BY_NAME["sigmoid"], LARGE, dtype)
    assert ("mosaic_gpu" in lowered(function, *arguments)) == takes_kernel


def test_vmap_counts_the_whole_batch_and_has_no_grid_limit(one_hopper):
    loss = BY_NAME["integer"]
    assert "mosaic_gpu" in lowered(jax.vmap(step(loss)), *abstract(loss, (70000, 1024)))


def test_vmap_cannot_grow_an_input_past_a_limit(one_hopper):
    loss = BY_NAME["integer"]
    too_many = abstract(loss, (64, 1024, 50257))
    assert "mosaic_gpu" not in lowered(jax.vmap(step(loss)), *too_many)
    forced = jax.vmap(step(loss, implementation="mosaic_gpu"))
    with pytest.raises(ValueError, match="index in 32 bits"):
        lowered(forced, *too_many)
    assert "mosaic_gpu" not in lowered(forced, *abstract(loss, (0, 4, 300)))


@pytest.mark.parametrize(("factor", "takes_kernel"), [(None, "true"), (0.5, "false")])
def test_a_scaled_loss_takes_xla(factor, takes_kernel, one_hopper):
    loss = BY_NAME["sigmoid"]

    def scaled(x, y):
        mean = loss.function(x, y, reduction="mean")
        return mean + 1 if factor is None else factor * mean

    main = lowered(jax.value_and_grad(scaled), *abstract(loss, LARGE)).split("func.func")[1]
    assert f"stablehlo.constant dense<{takes_kernel}>" in main


def test_a_summed_loss_inside_shard_map_is_not_taken_for_scaled(one_hopper):
    loss, mesh = BY_NAME["sigmoid"], jax.make_mesh((8,), ("data",))
    local = jax.grad(lambda x, y: loss.function(x, y, reduction="mean", axis=-1).sum())
    step = jax.shard_map(local, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    main = lowered(step, *abstract(loss, (65536, 4096), mesh=mesh)).split("func.func")[1]
    assert "stablehlo.constant dense<true>" in main


def test_the_choosing_machinery_changes_no_result(one_hopper):
    loss = BY_NAME["sigmoid"]
    x, y = loss.draw((2, 3, 5))
    half = jax.vmap(jax.value_and_grad(lambda x, y: loss.function(x, y, reduction="sum") / 2))
    expected, gradient = loss.expected(x, y, "sum", axis=(1, 2), weights=0.5)
    for function in (half, jax.jit(half), jax.jit(jax.checkpoint(half))):
        values, gradients = function(x, y)
        assert_close(values, expected)
        assert_close(gradients, gradient(np.ones(2)))


@over(KERNELS)
@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
def test_data_parallel_training_keeps_the_kernel_where_that_is_safe(loss, mode, one_hopper):
    mesh = jax.make_mesh((8,), ("data",), (AxisType.Auto if mode == "auto" else AxisType.Explicit,))
    arguments = abstract(loss, (2**21, 64) if loss.name == "linear" else (65536, 4096), mesh=mesh)
    function = step(loss)
    if mode == "manual":
        function = jax.shard_map(
            lambda x, y: step(loss)(x, y)[1], mesh=mesh, in_specs=P("data"), out_specs=P("data")
        )
    assert ("mosaic_gpu" in lowered(function, *arguments)) == (mode != "auto")
    if mode == "auto":
        with pytest.raises(ValueError, match="use explicit axes or shard_map"):
            lowered(step(loss, implementation="mosaic_gpu"), *arguments)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "capability", "reason"),
    [
        ("sigmoid", LARGE, jnp.bfloat16, None, "need an NVIDIA GPU"),
        ("sigmoid", LARGE, jnp.bfloat16, (7, 5), "this GPU has 7.5"),
        ("sigmoid", LARGE, jnp.float64, (9, 0), "not float64"),
        ("sigmoid", (2**28 + 1, 11), jnp.bfloat16, (9, 0), "index in 32 bits"),
        ("integer", (64, 2**20), jnp.bfloat16, (9, 0), "does not fit"),
        ("linear", (2**18, 8), jnp.float32, (9, 0), "takes bfloat16, not float32"),
        ("linear", (2**18, 8), jnp.bfloat16, (10, 0), "9.0 exactly"),
    ],
)
def test_past_a_limit_the_default_takes_xla_and_a_forced_choice_raises(
    name, shape, dtype, capability, reason, one_hopper, monkeypatch, x64
):
    monkeypatch.setattr(_hardware, "compute_capability", lambda: capability)
    arguments = abstract(BY_NAME[name], shape, dtype)
    assert "mosaic_gpu" not in lowered(step(BY_NAME[name]), *arguments)
    with pytest.raises(ValueError, match=f"cannot be honoured.*{reason}"):
        lowered(step(BY_NAME[name], implementation="mosaic_gpu"), *arguments)


def test_old_jax_takes_xla(monkeypatch):
    monkeypatch.setattr(_hardware, "compute_capability", lambda: (9, 0))
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(ValueError, match=r"need JAX 0\.11"):
        jaxloss.sigmoid_binary_cross_entropy(np.zeros(11), 1, implementation="mosaic_gpu")
