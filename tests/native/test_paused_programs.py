"""A pause from outside meets a native program's signals, and contexts that it has ended."""

import os
import signal

import pytest

from support.commands import GPUHEAP
from support.live_jobs import held_by, is_waiting_at_gate
from support.processes import environment, eventually
from support.shim_runs import values


@pytest.fixture
def start_case(job, simulator, driver_cases):
    def start_case(case, *options):
        launcher = [*GPUHEAP, "run", *options, "--"]
        return job([driver_cases, case], launcher, env=environment(**simulator))

    return start_case


def test_handler_of_a_held_thread_waits_for_the_memory_too(start_case, gpuheap):
    running = start_case("signal_while_it_is_held")
    assert gpuheap("pause", str(running.pid)).returncode == 0
    print(file=running.process.stdin, flush=True)
    eventually(lambda: is_waiting_at_gate(running.pid))
    os.kill(running.pid, signal.SIGTERM)
    assert running.process.stdout.readline() == "saving\n"
    eventually(lambda: is_waiting_at_gate(running.pid))
    assert gpuheap("resume", str(running.pid)).returncode == 0
    assert values(running.finish()) == [1, 0]


def test_signal_waits_until_an_idle_job_has_woken(start_case):
    running = start_case("signal_while_it_wakes", "--pause-idle=0.1")
    eventually(lambda: held_by(running.pid) == 0)
    assert values(running.finish()) == [1, 0]


@pytest.mark.parametrize("case", ["pause_after_a_reset", "pause_after_its_own_context"])
def test_pause_makes_no_context(start_case, gpuheap, case):
    running = start_case(case)
    for command in "pause", "resume":
        assert gpuheap(command, str(running.pid)).returncode == 0
    assert values(running.finish()) == [0]
