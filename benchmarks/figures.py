"""Results: one file that every part merges into, and Markdown tables of it for the manual."""

import datetime
import functools
import json
import math
import subprocess
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from benchmarks.timing import Ratio
from gpuheap._outputs import OutputFile, Outputs
from gpuheap._outputs.kinds import Kind

Cell = float | Ratio | None  # None does not apply, and NaN could not be measured.


class Figure(NamedTuple):
    what: str
    values: dict[str, Cell]  # By column, which is mostly an allocator.

    def __str__(self) -> str:
        cells = (f"{who} {_format(cell)}" for who, cell in self.values.items() if cell is not None)
        return f"{self.what}: {'; '.join(cells)}"

    def has_failed(self) -> bool:
        return "failed" in map(_format, self.values.values())


def claim(results: Path) -> OutputFile:
    """Raises InvalidArgumentError if the file holds anything but results."""
    results.parent.mkdir(parents=True, exist_ok=True)
    return Outputs().claim("--results", results, Kind("file of results", _holds_results))


def save(results: Path, part: str, figures: list[Figure]) -> None:
    saved = {"card": _card(), "date": str(datetime.date.today()), "rows": figures}
    claim(results).write(json.dumps(_load(results) | {part: saved}, indent=1).encode())


def tabulate(results: Path, order: Iterable[str]) -> str:
    """Rows from the same card and day share a table if they have the same columns."""
    parts, tables = _load(results), defaultdict(lambda: defaultdict(list))
    for name in filter(parts.__contains__, order):
        origin = f"{parts[name]['card']}, {parts[name]['date']}"
        for what, values in parts[name]["rows"]:
            tables[origin][tuple(values)].append(
                [f"`{name}`", what, *map(_format, values.values())]
            )
    lines = []
    for origin, by_columns in tables.items():
        lines += ["", origin]
        for columns, rows in by_columns.items():
            head = [["Part", "Figure", *columns], ["---"] * (2 + len(columns))]
            lines += ["", *(f"| {' | '.join(cells)} |" for cells in head + rows)]
    return "\n".join(lines)


def _format(cell: Cell | list[float]) -> str:
    """A ratio comes back from the file as a list."""
    if cell is None:
        return ""
    if isinstance(cell, Ratio | list):
        overall, lowest, highest = cell
        return "failed" if math.isnan(overall) else f"{overall:.3f} ({lowest:.3f} to {highest:.3f})"
    if math.isnan(cell):
        return "failed"
    return f"{cell:,.0f}" if isinstance(cell, int) or abs(cell) >= 100 else f"{cell:#.4g}"


@functools.cache
def _card() -> str:
    query = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return "no GPU"


def _holds_results(file: BinaryIO) -> bool:
    parts = json.load(file)
    return isinstance(parts, dict) and all(
        isinstance(part, dict) and set(part) == {"card", "date", "rows"} for part in parts.values()
    )


def _load(results: Path) -> dict:
    return json.loads(results.read_text() or "{}") if results.is_file() else {}
