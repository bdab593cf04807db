import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

TESTS = Path(__file__).parents[1]


def environment(**variables):
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path} | variables


def python(source, *arguments, timeout=60, **variables):
    command = [sys.executable, "-c", textwrap.dedent(source), *arguments]
    return subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, timeout=timeout
    )


def output_of(source, *arguments, **variables):
    """Run a program that must succeed without a word on standard error."""
    result = python(source, *arguments, **variables)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout.strip()


def eventually(condition):
    """Poll for something that another thread does and that nothing announces."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        os.sched_yield()
