"""Tells a signal that was sent to the supervisor alone from one that the program got as well.

The supervisor must relay only the first kind, but the kernel does not say whether a signal was
meant for one process or for its group. So a third process, the probe, waits in the group with every
signal blocked. A signal that is pending there has reached the program too.

Putting the supervisor and the program in different groups would not do: a session's leader cannot
leave its group, and pkill, Slurm and systemd signal each process whatever its group.
"""

import signal
import subprocess
import sys
from select import select

_SECONDS_UNTIL_PRESUMED_STOPPED = 0.5

# The probe reads a signal's number, and answers with the id of its sender or with -1. It waits a
# moment for senders that signal a job's processes one by one.
_SOURCE = """\
import os, signal
while question := os.read(0, 1):
    heard = signal.sigtimedwait(question, 0.05)
    os.write(1, b"%d" % (heard.si_pid if heard else -1))
"""


class GroupProbe:
    """Make it while every signal is blocked, since the probe inherits that mask."""

    def __init__(self, program: list[str]) -> None:
        # The probe's command line has the program's words, so `pkill -f` finds both or neither.
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _SOURCE, *program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )

    def also_received(self, received: signal.struct_siginfo) -> bool:
        assert self._process.stdin
        assert self._process.stdout
        try:
            self._process.stdin.write(bytes([received.si_signo]))
        except BrokenPipeError:
            return False
        while not select([self._process.stdout], [], [], _SECONDS_UNTIL_PRESUMED_STOPPED)[0]:
            # SIGSTOP cannot be blocked, and its sender may have continued only the supervisor.
            self._process.send_signal(signal.SIGCONT)
        return self._process.stdout.read(32) == b"%d" % received.si_pid

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
