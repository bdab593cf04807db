"""The time of `import gpuheap` in a new Python, beside that of a bare one. It needs no GPU."""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial

from benchmarks.figures import Figure
from benchmarks.timing import medians

_PROGRAMS = {
    "pass": "pass",
    "import gpuheap": "import gpuheap",
    "and Heap": "from gpuheap import Heap",
    "and install()": "import gpuheap; gpuheap.install()",
}


def measure() -> Iterator[Figure]:
    whole = medians({name: partial(_milliseconds, code) for name, code in _PROGRAMS.items()})
    yield Figure("ms for python -c", whole)
    yield Figure("ms that it adds", {name: each - whole["pass"] for name, each in whole.items()})


def _milliseconds(code: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", code], check=True)
    return (time.perf_counter() - started) * 1000
