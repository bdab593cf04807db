"""Draws docs/held.svg from the jobs' rows of "Held over live". It needs matplotlib.

Usage: python tools/plot_jobs.py [RESULTS.json]

It reads the results that `make bench` wrote, or else the table in docs/reference/benchmarks.md.
"""

import json
import math
import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
ALLOCATORS = {
    "gpuheap": "#1f6fd0",
    "PyTorch's default": "#59636e",
    "expandable_segments": "#97a1ac",
    "cudaMallocAsync": "#cbd2d9",
}


def read_results(results: Path) -> dict[str, list[float]]:
    return {
        job: [ratio or math.nan for ratio in ratios.values()]
        for job, part in json.loads(results.read_text()).items()
        for what, ratios in part["rows"]
        if what == "Held over live"
    }


def read_page() -> dict[str, list[float]]:
    row = r"^\| `(\w+)` \| Held over live \|((?: [\d.]* \|){4})"
    rows = re.findall(row, (DOCS / "reference/benchmarks.md").read_text(), re.MULTILINE)
    return {
        job: [float(cell.strip() or "nan") for cell in cells.split("|")[:-1]] for job, cells in rows
    }


if __name__ == "__main__":
    jobs = read_results(Path(sys.argv[1])) if sys.argv[1:] else read_page()
    if not jobs:
        sys.exit('No job has a row "Held over live", so there is nothing to draw.')
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "gpuheap", "font.size": 9}
    figure, axes = plt.subplots(figsize=(1.5 + 1.5 * len(jobs), 2.8), layout="constrained")
    for place, (name, colour) in enumerate(ALLOCATORS.items()):
        waste = [100 * (ratios[place] - 1) for ratios in jobs.values()]
        places = [job + 0.21 * (place - 1.5) for job in range(len(jobs))]
        axes.bar_label(axes.bar(places, waste, 0.2, label=name, color=colour), fmt="%.1f")
    axes.set_xticks(range(len(jobs)), jobs)
    axes.set_ylabel("Held beyond what is live, %")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=2, loc="upper left")
    figure.savefig(DOCS / "held.svg", metadata={"Date": None})
