"""Runs what the manual, the docstrings, the examples and the notebooks show."""

import doctest
import inspect
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxloss

ROOT = Path(__file__).parent.parent
LOSSES = [name for name in jaxloss.__all__ if name.islower()]
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```py" in page.read_text() and page.name != "your-trainer.md"  # See test_trainers.py.
]


def assert_examples_hold(text, name):
    names = {"jax": jax, "jnp": jnp, "jaxloss": jaxloss}
    examples = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples)
    assert result.failed == 0
    return result.attempted


@pytest.mark.parametrize("name", [*LOSSES, "LinearLogits", "Positives", "SparseLabels"])
def test_docstring(name):
    assert assert_examples_hold(getattr(jaxloss, name).__doc__, name)


@pytest.mark.parametrize(
    "name",
    sorted(
        set(LOSSES)
        - {"make_two_class", "siglip_loss", "clip_loss", "log_probs", "lazy_logits", "top_k"}
    ),
)
def test_help_explains_the_options_and_fits_a_screen(name):
    function = getattr(jaxloss, name)
    assert len(str(inspect.signature(function))) < 500
    for option in ("reduction", "where", "weights", "normalizer", "axis"):
        assert f"\n    {option}: " in function.__doc__


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    scripts = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    names = {}
    for script in scripts:
        exec(script, names)
    assert assert_examples_hold(page.read_text(), page.name) or scripts
    if page.name == "README.md":
        assert f"# {names['loss']:.4f}," in scripts[0]


def run_example(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
@pytest.mark.exhaustive  # CI runs it as the README does.
def test_multilabel_example_learns():
    output = run_example("train_multilabel.py", "--implementation", "xla")
    assert float(re.search(r"held-out F1: (\S+)", output)[1]) > 0.85


@pytest.mark.slow
def test_extreme_example_learns_as_optax_does():
    rows = re.findall(r"^(?:jaxloss|Optax) +(\S+)", run_example("train_extreme.py"), re.MULTILINE)
    assert [float(precision) > 0.9 for precision in rows] == [True, True]


@pytest.mark.slow
def test_retrieval_example_learns():
    before, after = re.findall(r"recall at 10 \w+: (\S+)", run_example("train_retrieval.py"))
    assert float(after) > 0.55 > 2 * float(before)
