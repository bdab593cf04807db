"""A pause from outside meets a native program's signals, and contexts that it has ended."""

import os
import signal

import pytest

from gpuheap._live.jobs import processes_of
from support.commands import GPUHEAP
from support.devices import in_thread
from support.live_jobs import held_by, is_waiting_at_gate
from support.processes import environment, eventually
from support.shim_runs import values


@pytest.fixture
def start_case(job, simulator, driver_cases):
    def start_case(case, *options, command="run"):
        launcher = [*GPUHEAP, command, *options, "--"]
        return job([driver_cases, case], launcher, env=environment(**simulator))

    return start_case


def terminate_at_the_gate(running, gpuheap):
    assert gpuheap("pause", str(running.pid)).returncode == 0
    print(file=running.process.stdin, flush=True)
    eventually(lambda: is_waiting_at_gate(running.pid))
    os.kill(running.pid, signal.SIGTERM)


def test_handler_of_a_held_thread_waits_for_the_memory_too(start_case, gpuheap):
    running = start_case("signal_while_it_is_held")
    terminate_at_the_gate(running, gpuheap)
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


def test_checked_job_is_not_paused_after_a_reset_either(start_case, gpuheap):
    running = start_case("pause_after_a_reset", command="check")
    assert "while it is being checked" in gpuheap("pause", str(running.pid)).stderr


def test_held_job_can_exit_beside_a_thread_that_asks_for_the_context(start_case, gpuheap):
    running = start_case("signal_while_it_is_held_in_a_retain")
    terminate_at_the_gate(running, gpuheap)
    eventually(lambda: running.process.poll() == 0)


def test_capture_that_a_pause_waits_for_can_ask_for_the_context(start_case):
    running = start_case("retain_in_a_capture")
    with processes_of(running.pid)[0].converse("pause") as pause:
        assert pause.hear() == "shut"
        print(file=running.process.stdin, flush=True)
        eventually(lambda: pause.say("wait") or pause.hear() == "still")
    running.wait()
    running.finish()


def test_reset_waits_for_a_resume_that_is_under_way(start_case, gpuheap):
    running = start_case("reset_during_a_resume")
    assert gpuheap("pause", str(running.pid)).returncode == 0
    resume = in_thread(lambda: gpuheap("resume", str(running.pid)))
    running.go_on()
    eventually(lambda: is_waiting_at_gate(running.pid))
    assert values(running.finish()) == [1]
    assert resume.result().returncode == 0
