"""Markdown for the manual."""

import importlib.metadata
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax

RESULTS = Path(__file__).parent.parent / "docs" / "results"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def machine(*packages: str) -> str:
    """The device, and the versions of those of `packages` that are installed."""
    device = jax.devices()[0]
    parts = [f"CPU, {os.cpu_count()} cores" if device.platform == "cpu" else device.device_kind]
    for package in ("jax", "optax", *packages):
        parts += [f"{package} {d.version}" for d in importlib.metadata.distributions(name=package)][
            :1
        ]
    return ", ".join(parts) + "."


def publish(text: str, name: str, folder: Path) -> None:
    print(text)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.md").write_text(text)
