"""Strict JAX settings, and the `implementation` fixture that runs one suite on every path."""

import collections
import dataclasses
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")  # No test needs a fast matmul.

import jax
import pytest
from jax.experimental import io_callback

from jaxloss._backends import hardware
from jaxloss._backends.head import plan
from jaxloss._core.backend import Target
from jaxloss._pipeline import dispatch, vmap_first

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_default_matmul_precision", "highest")

GPU = hardware.gpu_of(Target("cuda", hardware=tuple(jax.devices())))
HAS_GPU = GPU is not None and GPU.capability >= hardware.AMPERE


def pytest_addoption(parser):
    parser.addoption("--optimised", action="store_true", help="compile for a CPU as users do")
    parser.addoption("--every-case", action="store_true", help="run what `sample` leaves out too")
    parser.addoption("--as-gpu", choices=hardware.GENERATIONS, help="keep to this GPU's limits")


def pytest_configure(config):
    # LLVM's optimiser is a third of the tests' time. XLA's own passes still run.
    is_quick = GPU is None and not config.getoption("optimised")
    jax.config.update("jax_disable_most_optimizations", is_quick)
    if name := config.getoption("as_gpu"):
        from benchmarks import absent_gpus  # Not above: it loads Mosaic.

        (pretence := absent_gpus.running_as(name)).__enter__()
        config.add_cleanup(lambda: pretence.__exit__(None, None, None))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A few forced kernels exist only for Hopper."""
    is_another_gpu = "gpu" in item.keywords or item.config.getoption("as_gpu")
    try:
        return (yield)
    except ValueError as error:
        if is_another_gpu and "need compute capability 9.0" in str(error):
            pytest.skip("needs a Hopper GPU")
        raise


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "gpu" in item.keywords and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU from Ampere on"))
    left_out = set(sample(items))
    if not config.getoption("every_case"):
        items[:] = [item for item in items if item not in left_out]


def sample(items):
    """Gives the cases that are left to `--every-case`.

    Of every five of a `sampled` test, the first stays as it is and the second becomes slow. The
    slow stand-ins for a GPU keep one in three.
    """
    seen = collections.Counter()
    for item in (item for item in items if "gpu" not in item.keywords):
        path = item.callspec.params.get("path") if hasattr(item, "callspec") else None
        is_slow, mark = bool(item.get_closest_marker("slow")), item.get_closest_marker("sampled")
        if item.get_closest_marker("exhaustive"):
            yield item
        elif mark or (is_slow and path in ("interpreted", "xla-of-a-gpu")):
            period = mark.kwargs.get("period", 5) if mark else 3
            place = seen[group := (item.function, path, is_slow)] % period
            seen[group] += 1
            if place:
                item.add_marker(pytest.mark.slow)
                yield from [item] * (is_slow or place > 1)


@pytest.fixture
def compile_as(monkeypatch):
    """Has the backends build, for the CPU, what they would for another platform."""
    target_of = dispatch.target_of

    def set_platform(platform):
        def disguised(*arguments):
            return dataclasses.replace(target_of(*arguments), platform=platform)

        monkeypatch.setattr(dispatch, "target_of", disguised)
        jax.clear_caches()

    yield set_platform
    jax.clear_caches()


@pytest.fixture
def pretend_gpu(monkeypatch, pytestconfig):
    """Lets a program be lowered for a GPU that is not here: an H100, until this is called."""
    if HAS_GPU:
        pytest.skip("the real GPU runs this")

    def pretend(**changes):
        gpu = hardware.GENERATIONS[pytestconfig.getoption("as_gpu") or "H100"]
        gpu = dataclasses.replace(gpu, **changes)
        monkeypatch.setattr(hardware, "gpu_of", lambda target: gpu if target.hardware else None)

    pretend()
    return pretend


@pytest.fixture(
    params=[
        "xla",
        pytest.param("xla-of-a-gpu", marks=pytest.mark.slow),
        pytest.param("interpreted", marks=pytest.mark.slow),
        pytest.param("gpu", marks=pytest.mark.gpu),
        pytest.param("gpu-default", marks=pytest.mark.gpu),
    ]
)
def path(request, monkeypatch):
    loss = request.node.callspec.params.get("loss")
    is_other_layer = getattr(loss, "is_linear", False) and loss.name != "linear_integer"
    if is_other_layer and request.param in ("xla-of-a-gpu", "interpreted"):
        pytest.skip("too slow without a GPU; the tests of LinearLogits cover these paths")
    if request.param == "xla-of-a-gpu":
        request.getfixturevalue("compile_as")("cuda")
    if request.param != "interpreted":
        yield request.param
        return
    request.getfixturevalue("pretend_gpu")(multiprocessors=2)  # So that blocks take turns.
    request.getfixturevalue("compile_as")("cuda")
    from jax.experimental.pallas import mosaic_gpu

    monkeypatch.setattr("jaxloss._backends.mosaic_gpu.intrinsics.interpreted", True)
    # The interpreter is made of ordered callbacks, which the primitives must then declare.
    effects = jax.make_jaxpr(lambda: io_callback(print, None, ordered=True))().effects
    for primitive in (dispatch.primitive, vmap_first.primitive):

        def with_effects(*types, result_types=primitive.abstract_eval, **parameters):
            return result_types(*types, **parameters)[0], effects

        monkeypatch.setattr(primitive, "abstract_eval", with_effects)
    with mosaic_gpu.force_gpu_interpret_mode():
        yield request.param


@pytest.fixture
def implementation(path):
    return {"interpreted": "mosaic_gpu", "gpu": "mosaic_gpu", "gpu-default": None}.get(path, "xla")


@pytest.fixture
def engine_on_a_gpu(path, request, monkeypatch):
    """XLA's engine at any size, and with the dtypes that an H100 gets."""
    if path == "xla-of-a-gpu":
        request.getfixturevalue("pretend_gpu")
    monkeypatch.setattr(plan, "suits_xla_engine", lambda problem: True)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def small_blocks(monkeypatch):
    """Cuts `LinearLogits` as finely as each backend can."""
    monkeypatch.setattr(plan, "share", lambda problem, fraction: int(2**14 * fraction))
    monkeypatch.setattr(plan, "suits_xla_engine", lambda problem: True)
    monkeypatch.setattr(plan, "MIN_TAPERED", 8)
    monkeypatch.setattr(plan, "MAX_ROWS", 256)
    jax.clear_caches()
    yield
    jax.clear_caches()
