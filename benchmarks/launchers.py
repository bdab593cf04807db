"""Python under gpuheap's commands or compute-sanitizer, in a process that cannot hang a part."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
POOLS = {
    "pools on": {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},  # Or JAX leaves its neighbours no room.
    "pools off": {
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
        "NUMBA_CUDA_MAX_PENDING_DEALLOCS_COUNT": "0",  # It has no pool, but puts off its frees.
        "PLANTED_NO_CUPY_POOL": "1",  # CuPy has no variable of its own for this.
        "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",
    },
}


def under_gpuheap(mode: str, result: Path) -> list[str]:
    """`mode` is "run", or a mode of checking."""
    words = {"run": ["run"], "default": ["check"]}.get(mode, ["check", f"--{mode}"])
    return [sys.executable, "-m", "gpuheap", *words, "--json", str(result)]


def read_result(result: Path) -> dict:
    """It is empty if the command was killed."""
    return json.loads(result.read_text() or "{}") if result.exists() else {}


def under_sanitizer(*options: str) -> list[str]:
    # It has only ten ports by default. Those are left to the commands that findings give.
    ports = "--port=49200", "--max-connections=256", "--launch-timeout=0"
    # With backtraces of the host it keeps Python's objects alive, and no free would happen.
    return ["compute-sanitizer", *ports, "--show-backtrace=device", *options, sys.executable]


class Deadline:
    """Time for a whole part, of which no single wait may take more than `each`."""

    def __init__(self, seconds: float, each: float) -> None:
        self._end, self.each = time.monotonic() + seconds, each

    def next_wait(self) -> float:
        return max(min(self._end - time.monotonic(), self.each), 0)


class Process:
    def __init__(self, command: list[str], variables: dict[str, str] | None = None) -> None:
        # Not a pipe, which a child that outlives the command would keep open.
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self._process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | one_thread | (variables or {}),
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            process_group=0,
        )

    def finish(self, seconds: float) -> str:
        """Wait that long at most, and return all its output."""
        in_time = self._ends_within(seconds)
        if not in_time:
            self._process.terminate()  # `gpuheap check` then still writes what it has found.
            if not self._ends_within(5):
                os.killpg(self._process.pid, signal.SIGKILL)
        with self._output:
            self._output.seek(0)
            output = self._output.read().decode(errors="replace")
        return output if in_time else f"{output}\nIt was stopped before its end."

    def _ends_within(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode is not None


def explain(headline: str, findings: list[dict], output: str = "") -> None:
    """Print enough to find the cause without another run."""
    program_lines = [line for line in output.splitlines() if not line.startswith("gpuheap:")]
    details = [*map(json.dumps, findings), *program_lines[-25:]]
    print("\n    ".join([headline, *(line[:1500] for line in details)]), flush=True)
