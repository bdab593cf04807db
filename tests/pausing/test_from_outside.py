"""`gpuheap pause`, `gpuheap resume` and `--pause-idle`, on jobs that know nothing of them."""

import json
import signal
import sys
from pathlib import Path

import pytest

from gpuheap._live import pausing
from gpuheap._live.jobs import processes_of
from support.commands import GPUHEAP
from support.live_jobs import held_by, is_waiting_at_gate
from support.processes import environment, eventually

KEEPS_A_BLOCK = """
    import numpy
    heap = gpuheap.heap()
    with gpuheap.tagged("cache", keep=False):
        block = heap.alloc(8 * MiB)
    block.fill(7)
    stand_still()
    block.download(out := numpy.empty(block.nbytes, "u1"))
    print((out == 7).all(), heap.stats().held_bytes // MiB, heap.stats().peak_host_bytes // MiB)
"""


def test_job_is_held_at_its_next_call_and_keeps_all_content(job, gpuheap, checked_driver):
    running = job(
        KEEPS_A_BLOCK, launcher=[*GPUHEAP, "run", "--"], env=environment(**checked_driver)
    )
    for given_back in "8.0 MiB", "0 B":
        assert f"gave back {given_back}." in gpuheap("pause", str(running.root)).stderr
    assert held_by(running.root) == 0
    print(file=running.process.stdin, flush=True)
    eventually(lambda: is_waiting_at_gate(running.pid))
    assert held_by(running.root) == 0
    assert gpuheap("resume", str(running.root)).returncode == 0
    assert running.process.stdout.readline() == "True 8 8\n"


@pytest.mark.parametrize("last_word", [None, "wait", "save"])
def test_client_that_dies_half_way_leaves_the_job_as_it_was(job, checked_driver, last_word):
    running = job("    gpuheap.install()" + KEEPS_A_BLOCK, env=environment(**checked_driver))
    with processes_of(running.pid)[0].converse("pause") as conversation:
        assert conversation.hear() == "shut"
        while last_word and (conversation.say("wait") or conversation.hear() != "still"):
            pass
        if last_word == "save":
            conversation.say("save")
            assert json.loads(conversation.hear())["saved_bytes"] == 8 << 20
    eventually(lambda: held_by(running.pid) == 8)
    assert running.finish().startswith("True 8")


def test_work_that_never_ends_is_named_and_the_job_goes_on(job, gpuheap):
    running = job("""
        import threading
        block, stream, latch = gpuheap.heap().alloc(MiB), gpuheap.heap().stream(), threading.Event()
        stream.call(latch.wait)
        stand_still()
        latch.set()
        block.fill(1)
    """)
    result = gpuheap("pause", "--timeout", "0.1", str(running.pid))
    assert result.returncode == 1
    assert "has not finished" in result.stderr
    assert running.finish() == ""


def test_rank_that_another_waits_for_is_let_on_until_both_stand_still(job, gpuheap):
    """The first rank's work ends only once the second has got a call through its shut gate."""
    running = job("""
        import multiprocessing
        ready, launched, over = (multiprocessing.Event() for _ in range(3))

        def wait_for_the_other():
            block, stream = gpuheap.heap().alloc(2 * MiB), gpuheap.heap().stream()
            stream.call(launched.wait)
            ready.set()
            over.wait()

        def launch_when_shut():
            block = gpuheap.heap().alloc(4 * MiB)
            ready.wait()
            print(os.getpid(), flush=True)
            while not os.path.exists("shut"):
                os.sched_yield()
            block.fill(1)
            launched.set()
            over.wait()

        for rank in wait_for_the_other, launch_when_shut:
            multiprocessing.Process(target=rank, daemon=True).start()
        sys.stdin.readline()
        over.set()
    """)
    hear = pausing._hear

    def hear_and_tell_rank(*arguments):
        answers = hear(*arguments)
        Path("shut").touch()
        return answers

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pausing, "_hear", hear_and_tell_rank)
        assert pausing.pause(processes_of(running.root), 30).saved_bytes == 6 << 20
    assert gpuheap("resume", str(running.root)).returncode == 0
    assert held_by(running.root) == 6
    running.finish()


def test_job_with_no_room_stays_paused_and_can_try_again(job, gpuheap):
    running = job("""
        block, device = gpuheap.heap().alloc(8 * MiB), gpuheap._core.open_driver("host", 0)
        stand_still()
        device.resize(2 * MiB)
        stand_still()
        device.resize(8 * MiB)
        stand_still()
    """)
    gpuheap("pause", str(running.pid))
    running.go_on()
    result = gpuheap("resume", str(running.pid))
    assert (result.returncode, held_by(running.pid)) == (1, 0)
    assert "needs 8.0 MiB on device 0, and 2.0 MiB is free" in result.stderr
    running.go_on()
    assert (gpuheap("resume", str(running.pid)).returncode, held_by(running.pid)) == (0, 8)


def test_pages_that_another_process_has_opened_stay_and_are_reported(job, gpuheap):
    running = job("""
        import multiprocessing
        from gpuheap._memory import sharing
        shared, own = gpuheap.heap().alloc(4 * MiB), gpuheap.heap().alloc(8 * MiB)
        ticket = sharing.offer(gpuheap.heap(), shared.ptr)
        if os.fork() == 0:
            opened = sharing.SharedBlock(ticket, gpuheap._core.open_driver("host", 0), lambda: None)
            stand_still()
            os._exit(0)
        os.wait()
    """)
    assert "4.0 MiB stays on the device" in gpuheap("pause", str(running.root)).stderr


@pytest.mark.parametrize("command", ["pause", "resume"])
def test_unknown_pid_is_wrong_use(refused, command):
    assert "no process" in refused(command, "99999999")


def test_idle_job_gives_the_device_back_and_wakes_at_its_next_call(job, checked_driver, tmp_path):
    launcher = [*GPUHEAP, "run", "--pause-idle=0.1", "-o", "job.gpuheap", "--json=run.json", "--"]
    running = job(KEEPS_A_BLOCK, launcher=launcher, env=environment(**checked_driver))
    eventually(lambda: held_by(running.root) == 0)
    assert running.finish() == "True 8 8\n"
    assert json.loads((tmp_path / "run.json").read_text())["peak_host_bytes"] == 8 << 20


def test_idle_job_waits_for_room_and_says_so(job):
    running = job("""
        gpuheap.install(pause_idle=0.1)
        block, ballast = gpuheap.heap().alloc(8 * MiB), gpuheap._core.open_driver("host", 0)
        while gpuheap.heap().stats().held_bytes:
            os.sched_yield()
        ballast.resize(2 * MiB)
        import threading
        waking = threading.Thread(target=block.fill, args=[1])
        waking.start()
        stand_still()
        ballast.resize(8 * MiB)
        waking.join()
        print("awake")
    """)
    assert "waits for room to resume" in running.process.stderr.readline()
    assert running.finish() == "awake\n"


def test_ctrl_c_ends_the_wait_for_room(job):
    running = job("""
        gpuheap.install(pause_idle=0.1)
        block = gpuheap.heap().alloc(8 * MiB)
        while gpuheap.heap().stats().held_bytes:
            os.sched_yield()
        gpuheap._core.open_driver("host", 0).resize(2 * MiB)
        print(os.getpid(), flush=True)
        block.fill(1)
    """)
    assert "waits for room to resume" in running.process.stderr.readline()
    running.process.send_signal(signal.SIGINT)
    assert running.process.wait() != 0


@pytest.mark.parametrize("options", [["--pause-idle=0"], ["--pause-idle=1", "--no-stitch"]])
def test_idle_time_that_cannot_work_is_refused(refused, options):
    message = refused("run", *options, "--", sys.executable, "-c", "")
    assert "above 0" in message or "--no-stitch" in message


def test_report_shows_each_pause(gpuheap, write):
    program = """
        import gpuheap
        block = gpuheap.heap().alloc(8 << 20)
        gpuheap.pause()
        gpuheap.resume()
        gpuheap.pause()
    """
    gpuheap("run", "-o", "job.gpuheap", write("job.py", program))
    assert "2 pauses took up to 8.0 MiB off the device" in gpuheap("report", "job.gpuheap").stdout
    report = json.loads(gpuheap("report", "--json", "-", "job.gpuheap").stdout)
    first, second = report["traces"][0]["pauses"]
    assert [(each["nbytes"], each["paused_at"]["line"]) for each in (first, second)] == [
        (8 << 20, 3),
        (8 << 20, 5),
    ]
    assert first["from_seconds"] < first["to_seconds"] < second["from_seconds"]
