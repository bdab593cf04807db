"""Each signal reaches the program once, whoever it was sent to."""

import fcntl
import os
import signal
import termios

import pytest

# Real-time signals queue, so a second delivery cannot hide by merging with the first.
QUEUED = signal.SIGRTMIN
LAST = signal.SIGRTMAX

LISTENER = """
    import os, signal, sys
    watched = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGRTMIN, signal.SIGRTMAX}
    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    exec(sys.argv[1])
    print(os.getpid(), flush=True)
    while (number := signal.sigwait(watched)) != signal.SIGRTMAX:
        print(int(number), flush=True)
"""


@pytest.fixture
def listen(start, write):
    """Start a program that prints the signals it gets. Return the job and the program's id."""

    def listen(setup="", **options):
        job = start("run", write("listener.py", LISTENER), setup, **options)
        return job, int(job.stdout.readline())

    return listen


def signals_heard(job):
    """Signals are relayed lowest first, so any duplicate arrives before the highest."""
    job.send_signal(LAST)
    heard = [int(line) for line in job.stdout]
    assert job.wait() == 0
    return heard


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, QUEUED])
def test_signal_arrives_once(listen, send, number):
    job, _ = listen()
    send(job.pid, number)
    assert signals_heard(job) == [number]


def test_signal_to_the_group_does_not_hide_a_later_one_to_the_supervisor(listen):
    job, _ = listen()
    os.killpg(job.pid, QUEUED)
    os.kill(job.pid, QUEUED)
    assert signals_heard(job) == [QUEUED, QUEUED]


def test_signal_to_the_group_follows_a_program_that_left_it(listen):
    job, _ = listen("os.setpgrp()")
    os.killpg(job.pid, QUEUED)
    assert signals_heard(job) == [QUEUED]


@pytest.mark.parametrize("then", ["sys.stdin.read()", "os._exit(0)"])
def test_program_signals_its_launcher_and_not_itself_or_through_its_group(python, write, then):
    launcher = """
        import signal, subprocess, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGRTMIN, signal.SIGRTMAX})
        command = [sys.executable, "-m", "gpuheap", "run", "main.py"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as job:
            print(signal.sigtimedwait({signal.SIGRTMAX}, 60).si_pid == job.pid)
        print(job.returncode, signal.sigpending())
    """
    program = f"""
        import os, signal, sys
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {{signal.SIGRTMAX}})
        os.killpg(0, signal.SIGRTMIN)
        os.kill(os.getppid(), signal.SIGRTMAX)
        {then}
    """
    write("main.py", program)
    assert python(write("launcher.py", launcher)).stdout == "True\n0 set()\n"


def test_terminal_delivers_ctrl_c_once_and_its_hangup_too(listen):
    keyboard, terminal = os.openpty()
    job, _ = listen(
        stdin=terminal, start_new_session=True, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY)
    )
    os.close(terminal)
    os.write(keyboard, b"\x03")
    assert int(job.stdout.readline()) == signal.SIGINT
    os.close(keyboard)
    assert signals_heard(job) == [signal.SIGHUP]


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_job_stops_and_continues_as_a_whole(listen, send):
    job, _ = listen()
    for _ in range(2):
        send(job.pid, signal.SIGTSTP)
        assert os.waitid(os.P_PID, job.pid, os.WSTOPPED).si_status == signal.SIGTSTP
        send(job.pid, signal.SIGCONT)
        send(job.pid, QUEUED)
        assert int(job.stdout.readline()) == QUEUED
    assert signals_heard(job) == []


def test_stopped_group_is_continued_through_the_supervisor_alone(listen):
    job, _ = listen()
    os.killpg(job.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, job.pid, os.WSTOPPED)
    os.kill(job.pid, signal.SIGTERM)
    os.kill(job.pid, signal.SIGCONT)
    assert signals_heard(job) == [signal.SIGTERM]


def test_nothing_outlives_a_supervisor_that_is_killed(listen):
    job, _ = listen()
    job.kill()
    # The program holds the pipe open for as long as it lives.
    assert job.stdout.read() == ""


def test_summary_is_written_when_a_signal_kills_the_program(listen):
    job, _ = listen()
    job.send_signal(signal.SIGUSR1)
    assert "Nothing used the heap" in job.stderr.read()
    assert job.wait() == -signal.SIGUSR1
