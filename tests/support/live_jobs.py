"""Jobs that stand still until a test has looked at them."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from gpuheap._live.jobs import processes_of
from support.processes import eventually

_PRELUDE = """\
import os, sys, gpuheap
MiB = 1 << 20
def stand_still():
    print(os.getpid(), flush=True)
    sys.stdin.readline()
"""

# A launcher with no heap, whose ranks hold 20 and 10 MiB. It lists them in the file `pids`.
TWO_RANKS = """
    import subprocess
    if "RANK" in os.environ:
        block = gpuheap.heap().alloc(10 * MiB * (1 + int(os.environ["RANK"])))
        sys.exit(stand_still())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    ranks = [subprocess.Popen(sys.orig_argv, env=os.environ | {"RANK": r}, **pipes) for r in "10"]
    with open("pids", "wb") as pids:
        pids.writelines(rank.stdout.readline() for rank in ranks)
    stand_still()
"""

# The same as the prelude for C, where it follows that of `native_programs.build`.
STAND_STILL_IN_C = """
#include <stdio.h>
#include <unistd.h>
static void stand_still(void) { printf("%d\\n", getpid()); fflush(stdout); getchar(); }
"""


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: ") T " in Path(f"/proc/{pid}/stat").read_text())


def held_by(pid):
    answers = [process.ask("status") for process in processes_of(pid)]
    return sum(heap["held_bytes"] for answer in answers for heap in answer["heaps"]) >> 20


def is_waiting_at_gate(pid):
    return "futex" in Path(f"/proc/{pid}/wchan").read_text()


def line_marked(word):
    """The number of the line of job.py that ends in a comment of that word."""
    lines = Path("job.py").read_text().splitlines()
    (number,) = (at for at, line in enumerate(lines, 1) if line.endswith(f"# {word}"))
    return number


class Job:
    """`pid` is that of the process which stood still last, and `root` that of the command."""

    def __init__(self, process):
        self.process = process
        self.root = process.pid
        self.wait()

    def wait(self):
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        self.pid = int(line)

    def go_on(self):
        self.process.stdin.write("\n")
        self.process.stdin.flush()
        self.wait()

    def finish(self):
        output, errors = self.process.communicate("\n")
        assert self.process.returncode == 0, errors
        return output


@pytest.fixture
def job(write):
    """Start a command, or Python on a text as job.py, and wait until it stands still."""
    started = []

    def job(program, launcher=(), **options):
        if isinstance(program, str):
            program = [sys.executable, write("job.py", _PRELUDE + dedent(program))]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        started.append(subprocess.Popen([*launcher, *program], text=True, **pipes, **options))
        return Job(started[-1])

    yield job
    for process in started:
        with process:
            process.kill()
