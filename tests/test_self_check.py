"""`python -m jaxloss`."""

import subprocess
import sys

import jax
import pytest

import jaxloss
from jaxloss import __main__ as self_check


@pytest.mark.parametrize(
    ("platform", "taken"),
    [
        pytest.param("cpu", "XLA", marks=pytest.mark.slow),
        pytest.param("cuda", "rows", marks=pytest.mark.gpu),
    ],
)
def test_prints_versions_and_a_line_for_each_job(platform, taken, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", platform)
    output = subprocess.check_output([sys.executable, "-m", "jaxloss"], encoding="utf-8")
    assert f"jaxloss {jaxloss.__version__}, JAX {jax.__version__}" in output
    assert jax.devices(platform)[0].device_kind in output
    lines = [line.split() for line in output.splitlines() if line.startswith("softmax")]
    assert len(lines) == 3
    assert all(line[-1].endswith("×") for line in lines)
    assert lines[0][3] == taken


@pytest.mark.parametrize("excess", [0.05, float("nan")])
def test_exits_on_a_wrong_gradient(excess, monkeypatch, capsys):
    loss, check = self_check._ours, next(self_check.checks(4))

    def faulty(check, implementation, *arrays):
        value = loss(check, implementation, *arrays)
        return value if implementation else value + excess * (value - jax.lax.stop_gradient(value))

    monkeypatch.setattr(self_check, "checks", lambda rows: [check])
    monkeypatch.setattr(self_check, "_ours", faulty)
    with pytest.raises(SystemExit, match="disagrees with XLA"):
        self_check.main()
    assert "MISMATCH" in capsys.readouterr().out
