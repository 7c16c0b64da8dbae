"""Strict JAX settings, and the `implementation` fixture that runs one suite on every path."""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.

import jax
import pytest

from jaxloss import _hardware

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_default_matmul_precision", "highest")

HAS_HOPPER = _hardware.obstacle(forced=False) is None


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not HAS_HOPPER:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(scope="module", autouse=True)
def one_device(request):
    """Most users have one, and XLA's fastest forms need that. Sharding tests see all eight."""
    with pytest.MonkeyPatch.context() as patch:
        if request.module.__name__ != "test_sharding":
            patch.setattr(jax, "device_count", lambda: 1)
        yield
    jax.clear_caches()  # A trace remembers the count.


@pytest.fixture
def pretend_hopper(monkeypatch):
    """Lets the kernels be traced on any machine."""
    if jax.__version_info__ < (0, 11):
        pytest.skip("the kernels need JAX 0.11")
    if HAS_HOPPER:
        pytest.skip("the real GPU runs this")
    monkeypatch.setattr(_hardware, "compute_capability", lambda: _hardware.HOPPER)


@pytest.fixture(
    params=[
        "xla",
        pytest.param("interpreted", marks=pytest.mark.slow),
        pytest.param("gpu", marks=pytest.mark.gpu),
        pytest.param("gpu-default", marks=pytest.mark.gpu),
    ]
)
def path(request, monkeypatch):
    if request.param != "interpreted":
        yield request.param
        return
    request.getfixturevalue("pretend_hopper")
    from jax.experimental.pallas import mosaic_gpu

    monkeypatch.setattr("jaxloss._kernels.intrinsics.interpreted", True)
    monkeypatch.setattr(_hardware, "multiprocessors", lambda: 1)  # So that blocks take turns.
    with mosaic_gpu.force_gpu_interpret_mode():
        yield request.param


@pytest.fixture
def implementation(path):
    return {"xla": "xla", "gpu-default": None}.get(path, "mosaic_gpu")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
