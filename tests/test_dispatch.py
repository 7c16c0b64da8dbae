"""When a kernel runs, when XLA does, and what a forced choice says if it cannot."""

import dataclasses
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalogue import BY_NAME, over
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxloss
from benchmarks import absent_gpus
from jaxloss._backends import hardware
from jaxloss._losses.sigmoid import SIGMOID
from jaxloss._pipeline.internals import is_transposed
from jaxloss._pipeline.loss import compute

LARGE = (8192, 4096)
KERNELS = ["sigmoid", "positives", "integer", "linear", "linear_integer"]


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
@pytest.mark.sampled(period=2)
def test_default_takes_the_kernel_for_large_input_on_cuda(loss, pretend_gpu):
    shape = (2**18, 64) if loss.is_linear else LARGE
    assert "mosaic_gpu" in lowered(step(loss), *abstract(loss, shape))
    assert "mosaic_gpu" not in lowered(step(loss), *abstract(loss, (32, 10)))
    assert "mosaic_gpu" not in lowered(step(loss, implementation="xla"), *abstract(loss, shape))
    for platform in ("cpu", "tpu"):
        assert "mosaic_gpu" not in lowered(step(loss), *abstract(loss, shape), platform=platform)


@pytest.mark.parametrize("shape", [(2**19, 10), (2**17, 150), (2**17, 500)], ids=str)
def test_default_takes_the_kernel_for_many_short_rows(shape, pretend_gpu):
    loss, mesh = BY_NAME["integer"], jax.make_mesh((8,), ("data",))
    assert "mosaic_gpu" in lowered(step(loss), *abstract(loss, shape))
    assert "mosaic_gpu" in lowered(step(loss), *abstract(loss, (8 * shape[0], shape[1]), mesh=mesh))


@pytest.mark.parametrize(
    ("spelling", "takes_kernel"),
    [
        pytest.param(lambda x: x, True, id="argument"),
        pytest.param(lambda x: x @ jnp.eye(x.shape[1], dtype=x.dtype) + 1, True, id="layer"),
        pytest.param(lambda x: x.astype(jnp.float32), False, id="cast"),
        pytest.param(lambda x: 30 * jnp.tanh(x / 30), False, id="cap"),
        pytest.param(lambda x: x[:, 1:], False, id="slice"),
    ],
)
def test_what_xla_can_fuse_into_the_loss_is_left_to_xla(spelling, takes_kernel, pretend_gpu):
    loss = BY_NAME["integer"]
    mean = jax.value_and_grad(lambda x, y: loss.function(spelling(x), y).mean())
    assert ("mosaic_gpu" in lowered(mean, *abstract(loss, LARGE))) == takes_kernel


def test_vmap_counts_the_whole_batch_and_has_no_grid_limit(pretend_gpu):
    loss = BY_NAME["integer"]
    assert "mosaic_gpu" in lowered(jax.vmap(step(loss)), *abstract(loss, (70000, 1024)))


def test_vmap_cannot_grow_an_input_past_a_limit(pretend_gpu):
    loss = BY_NAME["integer"]
    too_many = abstract(loss, (64, 1024, 50257))
    assert "mosaic_gpu" not in lowered(jax.vmap(step(loss)), *too_many)
    forced = jax.vmap(step(loss, implementation="mosaic_gpu"))
    with pytest.raises(ValueError, match="index in 32 bits"):
        lowered(forced, *too_many)
    assert "mosaic_gpu" not in lowered(forced, *abstract(loss, (0, 4, 300)))


@over(["integer", "linear"])
def test_an_export_is_the_same_from_every_host(loss, pretend_gpu):
    arguments = abstract(loss, (2**18, 64) if loss.is_linear else LARGE)
    exported = jax.export.export(jax.jit(step(loss)), platforms=["cpu", "cuda"])(*arguments)
    assert "mosaic_gpu" not in exported.mlir_module()
    forced = jax.jit(step(loss, implementation="mosaic_gpu"))
    assert "mosaic_gpu" in jax.export.export(forced, platforms=["cuda"])(*arguments).mlir_module()


def test_blocks_are_sized_for_the_platform_that_is_exported_for():
    function = jax.jit(jax.grad(lambda h, w, y: jaxloss.linear_sigmoid_cross_entropy(h, w, y)))
    arguments = np.zeros((1024, 8), np.float32), np.zeros((8, 16384), np.float32)
    labels = jaxloss.Positives(np.zeros((1024, 1), np.int32))
    for platform, is_whole in [("cpu", False), ("cuda", True), ("tpu", True)]:
        text = jax.export.export(function, platforms=[platform])(*arguments, labels).mlir_module()
        assert ("1024x16384xf32" in text) == is_whole


@pytest.mark.parametrize(
    ("gpu", "classes", "blocks"),
    [
        ({}, 163840, 16),
        ({"multiprocessors": 78}, 163840, 8),
        ({"multiprocessors": 16}, 163840, 8),
        ({"multiprocessors": 78}, 262144, 1),
        ({"capability": (8, 0)}, 65536, 1),
    ],
    ids=str,
)
def test_a_cluster_is_no_larger_than_the_gpu_allows(gpu, classes, blocks, pretend_gpu, monkeypatch):
    from jaxloss._backends.mosaic_gpu import rows

    pretend_gpu(**gpu)
    clusters, launch = [], rows.launch
    monkeypatch.setattr(
        rows, "launch", lambda *a, **k: clusters.append(k["cluster"]) or launch(*a, **k)
    )
    loss = BY_NAME["integer"]
    lowered(step(loss, implementation="mosaic_gpu"), *abstract(loss, (256, classes), jnp.float32))
    assert clusters == [blocks]


@pytest.mark.parametrize("name", hardware.GENERATIONS)
@pytest.mark.parametrize("loss", ["sigmoid", "integer", "distillation", "linear_integer"])
@pytest.mark.sampled
def test_every_generation_has_a_kernel_for_the_largest_vocabulary(name, loss, pretend_gpu):
    pretend_gpu(**dataclasses.asdict(hardware.GENERATIONS[name]))
    loss = BY_NAME[loss]
    arguments = abstract(loss, (2**18, 64) if loss.is_linear else (64, 262144))
    with absent_gpus.lowering_for(name):
        assert "mosaic_gpu" in lowered(step(loss), *arguments)


@pytest.mark.parametrize(
    ("multiprocessors", "loss"), [(58, "distillation"), (24, "integer")], ids=["L4", "RTX 4060"]
)
def test_a_small_gpu_holds_the_largest_vocabulary_in_float32(multiprocessors, loss, pretend_gpu):
    pretend_gpu(capability=(8, 9), multiprocessors=multiprocessors, shared_memory=99 * 1024)
    arguments = abstract(BY_NAME[loss], (64, 262144), jnp.float32)
    with absent_gpus.lowering_for("L4"):
        assert "mosaic_gpu" in lowered(step(BY_NAME[loss]), *arguments)


@pytest.mark.parametrize("capability", [(7, 5), (8, 7), (13, 0)], ids=str)
def test_an_old_or_unknown_gpu_takes_xla(capability, pretend_gpu):
    pretend_gpu(capability=capability)
    assert "mosaic_gpu" not in lowered(
        step(BY_NAME["integer"]), *abstract(BY_NAME["integer"], LARGE)
    )


@over(KERNELS)
@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
@pytest.mark.sampled
def test_data_parallel_training_keeps_the_kernel_where_that_is_safe(loss, mode, pretend_gpu):
    mesh = jax.make_mesh((8,), ("data",), (AxisType.Auto if mode == "auto" else AxisType.Explicit,))
    arguments = abstract(loss, (2**21, 64) if loss.is_linear else (65536, 4096), mesh=mesh)
    function = step(loss)
    if mode == "manual":
        function = jax.shard_map(
            lambda x, y: step(loss)(x, y)[1], mesh=mesh, in_specs=P("data"), out_specs=P("data")
        )
    is_safe = mode != "auto" or loss.is_linear
    assert ("mosaic_gpu" in lowered(function, *arguments)) == is_safe
    if not is_safe:
        with pytest.raises(ValueError, match="use explicit axes or shard_map"):
            lowered(step(loss, implementation="mosaic_gpu"), *arguments)
        typed = jax.sharding.explicit_axes(
            partial(loss.function, reduction="mean"), in_sharding=(P("data"),) * 2
        )
        with jax.set_mesh(mesh):
            assert "mosaic_gpu" in lowered(jax.grad(typed), *arguments)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "gpu", "reason"),
    [
        ("sigmoid", LARGE, jnp.bfloat16, {"capability": (7, 5)}, "this GPU has 7.5"),
        ("sigmoid", LARGE, jnp.float64, {}, "not float64"),
        ("sigmoid", LARGE, jnp.float8_e4m3fn, {}, "not float8"),
        ("sigmoid", (2**28 + 1, 11), jnp.bfloat16, {}, "index in 32 bits"),
        ("integer", (64, 2**22), jnp.bfloat16, {}, "does not fit"),
        ("integer", (64, 2**18), jnp.float32, {"multiprocessors": 8}, "does not fit"),
        ("integer", (64, 2**18), jnp.bfloat16, {"shared_memory": 2**15}, "does not fit"),
    ],
)
def test_past_a_limit_the_default_takes_xla_and_a_forced_choice_raises(
    name, shape, dtype, gpu, reason, pretend_gpu, x64
):
    pretend_gpu(**gpu)
    arguments = abstract(BY_NAME[name], shape, dtype)
    assert "mosaic_gpu" not in lowered(step(BY_NAME[name]), *arguments)
    with pytest.raises(ValueError, match=f"cannot be honoured.*{reason}"):
        lowered(step(BY_NAME[name], implementation="mosaic_gpu"), *arguments)


@pytest.mark.parametrize(
    ("dtype", "gpu", "reason"),
    [
        (jnp.float32, {}, "cannot give the precision 'highest'"),
        (jnp.bfloat16, {"capability": (10, 0)}, "capability 9.0 for the rank"),
    ],
)
def test_a_layer_that_no_kernel_takes_names_the_cause(dtype, gpu, reason, pretend_gpu):
    pretend_gpu(**gpu)
    loss = BY_NAME["linear_integer"]
    forced = partial(loss.function, statistics=("rank",), implementation="mosaic_gpu")
    with pytest.raises(ValueError, match=f"cannot be honoured.*{reason}"):
        lowered(forced, *abstract(loss, (2**18, 8), dtype))


def test_a_cpu_and_a_loss_on_probabilities_have_no_kernel(pretend_gpu):
    for name, platform, reason in [
        ("sigmoid", "cpu", "need an NVIDIA GPU"),
        ("binary", "cuda", "on logits"),
    ]:
        with pytest.raises(ValueError, match=reason):
            forced = step(BY_NAME[name], implementation="mosaic_gpu")
            lowered(forced, *abstract(BY_NAME[name], LARGE), platform=platform)


@over(["sigmoid", "focal_root", "binary", "integer", "softmax", "js", "linear", "linear_integer"])
def test_only_a_tpu_is_asked_for_accurate_exponentials_and_logarithms(loss):
    arguments = abstract(loss, (2**17, 64), jnp.float32)
    for platform in ("tpu", "cpu"):
        traced = jax.jit(step(loss)).trace(*arguments)
        module = traced.lower(lowering_platforms=(platform,)).compiler_ir()
        names = "stablehlo.exponential", "stablehlo.log"
        # JAX also leaves a plain call that nothing reads.
        read = [op for op in inside(module.operation) if op.name in names and any(op.result.uses)]
        assert {"HIGHEST" in str(op) for op in read} == {platform == "tpu"}


def inside(operation):
    for block in (block for region in operation.regions for block in region):
        for op in block:
            yield from (op.operation, *inside(op))


def test_an_operand_that_no_backend_knows_is_refused():
    with pytest.raises(TypeError, match="has no operand wieghts"):
        compute(SIGMOID, {}, logits=np.zeros(3), labels=np.ones(3), wieghts=np.ones(3))


def test_a_tied_kernel_is_known_under_jit_and_grad():
    seen = []

    def total(embedding):
        kernels = embedding, embedding.T, jax.lax.stop_gradient(embedding.T).astype(jnp.bfloat16)
        seen.append([is_transposed(kernel) for kernel in kernels])
        return embedding.sum()

    jax.jit(jax.grad(total))(np.ones((2, 3), np.float32))
    assert seen == [[False, True, True]]
