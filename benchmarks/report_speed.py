"""The time and memory that `gpuheap report --html --json` takes on two cores. It needs no GPU."""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.figures import Figure
from benchmarks.synthetic_job import LEAK_BYTES, write_job

ROUNDS = 3


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    resident_gib: float
    page_mb: float


def measure() -> Iterator[Figure]:
    if importlib.util.find_spec("plotly") is None:
        yield Figure("not measured, since the page needs the package plotly", {})
        return
    with tempfile.TemporaryDirectory() as folder:
        paths = {events: Path(folder, f"{events}.gpuheap") for events in (10**6, 10**7)}
        peaks = {path: write_job(path, events) for events, path in paths.items()}
        rounds = [[_report(path, peak) for path, peak in peaks.items()] for _ in range(ROUNDS)]
    small, large = (_median(costs) for costs in zip(*rounds, strict=True))

    names = "Seconds", "CPU seconds", "Peak resident memory, GiB", "Page, MB"
    for what, fewer, more in zip(names, small, large, strict=True):
        yield Figure(what, {"1 million events": fewer, "10 million": more})


def _median(costs: tuple[Cost, ...]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def _report(path: Path, peak: int) -> Cost:
    page, result = path.with_suffix(".html"), path.with_suffix(".json")
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    command = ["taskset", "-c", cores, sys.executable, "-m", "gpuheap", "report"]
    started = time.perf_counter()
    child = subprocess.Popen(
        [*command, "--html", page, "--json", result, path], stdout=subprocess.DEVNULL
    )
    _, child.returncode, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - started
    assert child.returncode == 0
    told = json.loads(result.read_text())
    assert told["peak_live_bytes"] == peak
    assert [each["nbytes"] for each in told["findings"] if each["kind"] == "growth"] == [LEAK_BYTES]
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Cost(seconds, cpu_seconds, usage.ru_maxrss / 2**20, page.stat().st_size / 1e6)
