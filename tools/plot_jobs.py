"""Draws docs/held.svg from the table of jobs in docs/reference/benchmarks.md. It needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
ALLOCATORS = {
    "gpuheap": "#1f6fd0",
    "PyTorch's default": "#59636e",
    "expandable_segments": "#97a1ac",
    "cudaMallocAsync": "#cbd2d9",
}


def held_over_live() -> dict[str, list[float]]:
    row = r"^\| `(\w+)` \| Held over live \|((?: [\d.]+ \|){4})"
    rows = re.findall(row, (DOCS / "reference/benchmarks.md").read_text(), re.MULTILINE)
    return {job: [float(cell) for cell in cells.split("|")[:-1]] for job, cells in rows}


if __name__ == "__main__":
    jobs = held_over_live()
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "gpuheap", "font.size": 9}
    figure, axes = plt.subplots(figsize=(7.5, 2.8), layout="constrained")
    for place, (name, colour) in enumerate(ALLOCATORS.items()):
        waste = [100 * (ratios[place] - 1) for ratios in jobs.values()]
        places = [job + 0.21 * (place - 1.5) for job in range(len(jobs))]
        axes.bar_label(axes.bar(places, waste, 0.2, label=name, color=colour), fmt="%.1f")
    axes.set_xticks(range(len(jobs)), jobs)
    axes.set_ylabel("Held beyond what is live, %")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=2, loc="upper left")
    figure.savefig(DOCS / "held.svg", metadata={"Date": None})
