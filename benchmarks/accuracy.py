"""The worst relative error of the sigmoid loss and its gradient, against NumPy float64.

The logits are every finite bfloat16 and a dense float32 grid, with labels of 0 and of 1.
"""

import argparse
import importlib.util
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxloss
from benchmarks import report

BOUNDS = {10: 2e-6, 80: 1e-5}
Pair = tuple[np.ndarray, np.ndarray]


def through_jax(loss: Callable, x: np.ndarray, y: np.ndarray) -> Pair:
    terms, pull_back = jax.vjp(jax.jit(lambda x: loss(x, jnp.asarray(y))), x)
    return np.asarray(terms), np.asarray(pull_back(jnp.ones_like(terms))[0])


def through_torch(x: np.ndarray, y: np.ndarray) -> Pair:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    logits, labels = (torch.tensor(a, dtype=torch.float32, device=device) for a in (x, y))
    terms = torch.nn.functional.binary_cross_entropy_with_logits(
        logits.requires_grad_(), labels, reduction="none"
    )
    return terms.detach().cpu().numpy(), torch.autograd.grad(terms.sum(), logits)[0].cpu().numpy()


def errors(found: Pair, x: np.ndarray, y: np.ndarray) -> list[float]:
    """For each range of `BOUNDS`, then beyond: of the loss, and of the gradient."""
    sign = np.where(y, -1.0, 1.0)
    wrongness = sign * x.astype(np.float64)
    exact = np.logaddexp(0, wrongness), sign * np.exp(-np.logaddexp(0, -wrongness))
    # Results below 1e-30 are on their way to underflow, so there the error is absolute.
    relative = [
        np.abs(a - b) / np.maximum(np.abs(b), 1e-30) for a, b in zip(found, exact, strict=True)
    ]
    return [
        float(error[np.abs(x) <= limit].max()) for limit in (*BOUNDS, np.inf) for error in relative
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=report.RESULTS, help="where the table goes")
    arguments = parser.parse_args()

    halves = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16).astype(np.float32)
    grid = np.concatenate(
        [halves[np.isfinite(halves)], np.linspace(-80, 80, 2**22, dtype=np.float32)]
    )
    x = np.stack([grid, grid])
    y = np.broadcast_to([[False], [True]], x.shape)
    contenders: dict[str, Callable[[], Pair]] = {}
    paths = {"XLA": "xla"} | ({"kernel": "mosaic_gpu"} if jax.default_backend() == "gpu" else {})
    for name, path in paths.items():
        loss = partial(jaxloss.sigmoid_binary_cross_entropy, implementation=path)
        for dtype in (np.float32, np.bool_):
            contenders[f"jaxloss {name}, {np.dtype(dtype)} labels"] = partial(
                through_jax, loss, x, y.astype(dtype)
            )
    contenders["Optax"] = partial(through_jax, optax.sigmoid_binary_cross_entropy, x, y)
    if importlib.util.find_spec("torch"):
        contenders["PyTorch"] = partial(through_torch, x, y)

    found = {name: errors(run(), x, y) for name, run in contenders.items()}
    ranges = [*(f"to {limit}" for limit in BOUNDS), "anywhere"]
    header = ["", *(f"{what} {where}" for where in ranges for what in ("loss", "gradient"))]
    rows = [[name, *(f"{error:.1e}" for error in worst)] for name, worst in found.items()]
    report.publish(
        f"{report.machine('torch')}\n\n{report.table(header, rows)}",
        f"accuracy-{jax.default_backend()}",
        arguments.out,
    )
    bounds = np.repeat(list(BOUNDS.values()), 2)
    if not all((worst[:4] <= bounds).all() for name, worst in found.items() if "jaxloss" in name):
        raise SystemExit("jaxloss is outside its documented bounds")


if __name__ == "__main__":
    main()
