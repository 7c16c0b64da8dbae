"""Draws the manual's chart from the GPU tables that `benchmarks.speed` wrote."""

import matplotlib.pyplot as plt
import numpy as np

from benchmarks import report

JOBS = [
    "sigmoid 8192×32768 float32",
    "sigmoid 8192×32768 bfloat16",
    "Positives 8192×32768 bfloat16",
    "focal 8192×32768 bfloat16",
    "softmax 16384×32768 bfloat16",
    "distillation 4096×131072 bfloat16",
    "head 8192×640×262144",
    "head 8192×640×262144, 60% masked",
    "sigmoid 4096×768×131072",
    "SigLIP 16384 pairs × 768",
]
PEERS = {"torch.compile": "#d95f02", "Optax": "#7570b3"}


def leads() -> dict[tuple[str, str], float]:
    """By job and peer. Each ratio is taken within one table, and so within one run."""
    found = {}
    for name in ("dense-gpu", "layer-gpu"):
        times = (report.RESULTS / f"{name}.md").read_text().split("**Temporary")[0]
        lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in times.splitlines()]
        header, _, *rows = filter(None, lines)
        for row in (dict(zip(header, cells, strict=True)) for cells in rows):
            for peer in filter(row.get, PEERS):
                found[row["job"], peer] = float(row[peer]) / float(row["jaxloss"])
    return found


def main() -> None:
    table = leads()
    figure, axes = plt.subplots(figsize=(8, 5), layout="constrained")
    places = np.arange(len(JOBS))
    for shift, (peer, colour) in zip((-0.2, 0.2), PEERS.items(), strict=True):
        ratios = [table[job, peer] for job in JOBS]
        bars = axes.barh(places + shift, np.minimum(ratios, 7), 0.4, label=peer, color=colour)
        axes.bar_label(bars, [f"{r:.1f}×" + " (cut off)" * (r > 7) for r in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(places, JOBS)
    axes.set(xlim=(0, 9), xlabel="time over jaxloss's, for value and gradient on an H100")
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(report.RESULTS / "speed-gpu.png", dpi=110)


if __name__ == "__main__":
    main()
