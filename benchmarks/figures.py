"""Results: one file that every part merges into, and a table of it."""

import datetime
import functools
import json
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from gpuheap._outputs import OutputFile, Outputs
from gpuheap._outputs.kinds import Kind


class Figure(NamedTuple):
    what: str
    values: dict[str, float]  # By allocator.
    target: str = ""
    met: bool | None = None


def claim(results: Path) -> OutputFile:
    """Raises InvalidArgumentError if the file holds anything but results."""
    results.parent.mkdir(parents=True, exist_ok=True)
    return Outputs().claim("--results", results, Kind("file of results", _holds_results))


def save(results: Path, part: str, figures: list[Figure]) -> None:
    saved = {"card": _card(), "date": str(datetime.date.today()), "figures": figures}
    claim(results).write(json.dumps(_load(results) | {part: saved}, indent=1).encode())


def tabulate(results: Path, order: Iterable[str]) -> str:
    parts, lines = _load(results), []
    for name in filter(parts.__contains__, order):
        lines += ["", f"{name} ({parts[name]['card']}, {parts[name]['date']})"]
        for figure in map(Figure._make, parts[name]["figures"]):
            values = ", ".join(f"{who} {value:.5g}" for who, value in figure.values.items())
            verdict = {True: "met", False: "MISSED", None: ""}[figure.met]
            target = f" [{figure.target}]" if figure.target else ""
            lines.append(f"  {verdict:6} {figure.what}: {values}{target}")
    return "\n".join(lines)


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
        isinstance(part, dict) and set(part) == {"card", "date", "figures"}
        for part in parts.values()
    )


def _load(results: Path) -> dict:
    return json.loads(results.read_text() or "{}") if results.is_file() else {}
