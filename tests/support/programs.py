"""Running a function of `gpu_programs` in a process of its own, with or without gpuheap."""

import json
import subprocess
import sys
from types import SimpleNamespace

from support.processes import environment

QUIET = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", "NCCL_SOCKET_IFNAME": "lo"}


def run_plain(program, *arguments, launcher=(), **variables):
    finished = subprocess.run(
        [sys.executable, *launcher, "-m", "gpu_programs", program, *arguments],
        env=environment(**QUIET, **variables),
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert finished.returncode == 0, finished.stderr[-6000:]
    result, _, summary = finished.stdout.rpartition("\nRESULT ")[2].partition("\n")
    return SimpleNamespace(
        result=json.loads(result), summary=json.loads(summary or "{}"), stderr=finished.stderr
    )


def run(program, *arguments, options=(), **variables):
    launcher = ["-m", "gpuheap", "run", "--json", "-", *options]
    return run_plain(program, *arguments, launcher=launcher, **variables)


def on_heap(program, *arguments, **options):
    finished = run(program, *arguments, **options)
    assert finished.summary["driver"] == "cuda"
    assert finished.summary["allocations"] > 0, finished.stderr
    assert "FallbackWarning" not in finished.stderr
    return finished.result
