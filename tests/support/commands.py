"""Fixtures that run the `gpuheap` command, and other programs, as a user's shell would."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from textwrap import dedent

import pytest

from support.warm_start import run_warm

GPUHEAP = [sys.executable, "-m", "gpuheap"]


@pytest.fixture
def clean_slate(tmp_path, monkeypatch):
    """Run in an empty folder on the host driver, whatever the machine and its settings."""
    for name in [name for name in os.environ if name.startswith("GPUHEAP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GPUHEAP_DRIVER", "host")
    # A supervisor that is killed leaves its folder behind.
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_gpu(clean_slate, monkeypatch):
    monkeypatch.delenv("GPUHEAP_DRIVER")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def write(clean_slate, tmp_path):
    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(dedent(text).lstrip())
        return name

    return write


@pytest.fixture
def gpuheap(clean_slate):
    """Run the command. With options for `subprocess.run`, it starts in a new interpreter."""

    def gpuheap(*words, **options):
        return _finish([*GPUHEAP, *words], **options) if options else run_warm(words, os.environ)

    return gpuheap


@pytest.fixture
def python(clean_slate):
    return lambda *words, **options: _finish([sys.executable, *words], **options)


@pytest.fixture
def refused(gpuheap):
    """Run a command that is wrong use, and return its message."""

    def refused(*words):
        result = gpuheap(*words)
        assert (result.returncode, result.stdout) == (2, "")
        assert "Traceback" not in result.stderr
        return result.stderr

    return refused


@pytest.fixture
def start(clean_slate):
    """Start gpuheap in a process group of its own, as a shell starts a job."""
    jobs = []

    def start(*words, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        group = {} if options.get("start_new_session") else {"process_group": 0}
        jobs.append(subprocess.Popen([*GPUHEAP, *words], text=True, **pipes | group | options))
        return jobs[-1]

    yield start
    for job in jobs:
        with job, suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)


def _finish(command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)
