"""Runs the notebooks, and their first cell against a mock of pip."""

import importlib.metadata
import json
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
IN_COLAB = "5_language_model"  # .ci/colab runs it.
WHEEL = "jaxloss-0.2.0-py3-none-any.whl"
URL = "https://example.invalid/jaxloss.git"
COLAB = ("jax", "flax", "optax", "numpy", "matplotlib", "scikit-learn")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
(JAX_RANGE,) = (text[3:] for text in PROJECT["dependencies"] if text.startswith("jax"))

each_notebook = pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


def first_cell(notebook=NOTEBOOKS[0]):
    return "".join(code_cells(notebook)[0]["source"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "notebook",
    [pytest.param(n, marks=[pytest.mark.exhaustive] * (n.stem == IN_COLAB)) for n in NOTEBOOKS],
    ids=lambda path: path.stem,
)
def test_notebook_runs_and_plots(notebook, monkeypatch):
    import nbclient  # Not above: `pytest -m gpu` collects this file without Jupyter.
    import nbformat

    # A first cell that wrongly installs must fail, and not upgrade this environment.
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    cells = nbclient.execute(nbformat.read(notebook, as_version=4)).cells
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


@each_notebook
def test_notebook_has_no_outputs(notebook):
    assert not any(cell["outputs"] or cell["execution_count"] for cell in code_cells(notebook))


def test_first_cells_are_identical():
    assert len({first_cell(notebook) for notebook in NOTEBOOKS}) == 1


def test_first_cell_asks_for_the_oldest_supported_jax():
    assert f">= ({JAX_RANGE.removeprefix('>=').replace('.', ', ')})" in first_cell()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The notebook's folder, two levels below `tmp_path`."""
    folder = tmp_path / "notebooks" / "mine"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def install(folder, monkeypatch):
    """Runs the first cell, and returns the packages of its only pip call, or None."""

    def install(*, url="", installed=COLAB, broken=("jaxloss",), pip_error=b""):
        calls = []

        def run(command, **_):
            if command[1] == "-c":
                return SimpleNamespace(returncode=int(any(name in command[2] for name in broken)))
            assert command[:5] == [sys.executable, "-m", "pip", "install", "-U"]
            calls.append([str(package) for package in command[5:]])
            return SimpleNamespace(returncode=int(bool(pip_error)), stderr=pip_error)

        packages = [SimpleNamespace(name=name) for name in installed]
        jax.devices()  # JAX looks for its plugins among the real packages.
        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "run", run)
            patch.setattr(importlib.metadata, "distributions", lambda: packages)
            exec(first_cell().replace('GIT_URL = ""', f"GIT_URL = {url!r}"), {})
        assert len(calls) <= 1
        return calls[0] if calls else None

    return install


def make_checkout(path):
    (path / "jaxloss").mkdir()
    (path / "jaxloss" / "__init__.py").touch()


def test_installs_nothing_if_everything_imports(install, capsys):
    assert install(broken=(), url=URL) is None
    assert jax.devices()[0].device_kind in capsys.readouterr().out


def test_repairs_an_nnx_that_does_not_import_without_a_source(install):
    assert install(broken=("nnx",))[:2] == [f"jax[cpu]{JAX_RANGE}", "flax"]


def test_takes_a_wheel_beside_the_notebook(install, folder):
    (folder / WHEEL).touch()
    (folder / "jaxloss").mkdir()  # A folder of that name is no checkout.
    assert install()[0] == str(folder / WHEEL)


def test_prefers_a_checkout_above_the_notebook(install, folder, tmp_path):
    (folder / WHEEL).touch()
    make_checkout(tmp_path)
    assert install()[0] == str(tmp_path)


@pytest.mark.parametrize("url", [URL, f"git+{URL}"])
def test_the_git_url_wins(install, folder, tmp_path, url):
    (folder / WHEEL).touch()
    make_checkout(tmp_path)
    assert install(url=url)[0] == f"git+{URL}"


def test_without_a_source_says_what_to_do_in_one_sentence(install):
    with pytest.raises(RuntimeError, match=r"^Set GIT_URL [^.\n]* wheel [^.\n]*\.$"):
        install()


@pytest.mark.parametrize(
    ("plugin", "extra"),
    [
        ("nvidia-nccl-cu13", "cpu"),
        ("jax-cuda12-plugin", "cuda12"),
        ("jax_cuda12_plugin", "cuda12"),
        ("jax-cuda13-plugin", "cuda13"),
        ("libtpu", "tpu"),
    ],
)
def test_upgrades_the_plugin_flax_and_optax_with_jax(install, plugin, extra):
    packages = install(url=URL, installed=(*COLAB, plugin))
    numpy = f"numpy=={np.__version__}"
    assert packages[1:] == [f"jax[{extra}]{JAX_RANGE}", "flax", "optax", numpy]


def test_adds_what_is_missing_and_leaves_an_unloaded_numpy_free(install, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "numpy")
        packages = install(url=URL, installed=("numpy",))
    assert packages[1:] == [f"jax[cpu]{JAX_RANGE}", "flax", "optax", "matplotlib", "scikit-learn"]


def test_shows_why_pip_failed(install):
    with pytest.raises(RuntimeError, match="no such repository"):
        install(url=URL, pip_error=b"no such repository")
