"""The supervisor relays signals to and from the program, and stops when the program's job does."""

import os
import signal
from contextlib import suppress

from gpuheap._launching.group_probe import GroupProbe

EVERY_SIGNAL = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}

_STOP_REQUESTS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


def relay_until_exit(program: int, probe: GroupProbe) -> None:
    """Return when the program has ended, leaving it unreaped. Every signal must be blocked."""
    asked_to_stop = False
    while True:
        received = signal.sigwaitinfo(EVERY_SIGNAL)
        _relay(received, program, probe)
        if received.si_signo in _STOP_REQUESTS or received.si_signo == signal.SIGCONT:
            asked_to_stop = received.si_signo != signal.SIGCONT

        change = os.waitid(os.P_PID, program, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
        if change is None:
            continue
        if change.si_code != os.CLD_STOPPED:
            # The program's last act may have been a signal to its parent.
            while last := signal.sigtimedwait(EVERY_SIGNAL, 0):
                if last.si_pid == program:
                    _relay(last, program, probe)
            return
        # The supervisor does not follow a bare SIGSTOP. Its sender knows the program's id and will
        # continue only the program, which would leave the supervisor stopped.
        if asked_to_stop or change.si_status in _STOP_REQUESTS:
            _stop_like_program(change.si_status)


def raise_by_default_action(number: int) -> None:
    """Have a signal stop or kill this process, whatever its handler and mask."""
    if number not in EVERY_SIGNAL:
        signal.raise_signal(number)
        return
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.pthread_sigmask(signal.SIG_BLOCK, {number})


def _relay(received: signal.struct_siginfo, program: int, probe: GroupProbe) -> None:
    """Send a signal to the process that would have got it without the supervisor in between."""
    if received.si_signo == signal.SIGCHLD or received.si_pid == os.getpid():
        return
    # The probe is asked in every case, so that it keeps no old signal to confuse with a new one.
    sent_to_group = probe.also_received(received)
    if _is_overtaken(received.si_signo):
        return
    if received.si_pid == program:
        # The first process of a container has the parent 0, which `kill` takes for the group.
        if not sent_to_group and (parent := os.getppid()):
            with suppress(PermissionError, ProcessLookupError):
                os.kill(parent, received.si_signo)
    elif not (sent_to_group and os.getpgid(program) == os.getpgrp()):
        os.kill(program, received.si_signo)


def _is_overtaken(number: int) -> bool:
    """Whether a pending signal cancels this one. Of a stop and a SIGCONT, the later one counts."""
    if number == signal.SIGCONT:
        return not _STOP_REQUESTS.isdisjoint(signal.sigpending())
    return number in _STOP_REQUESTS and signal.SIGCONT in signal.sigpending()


def _stop_like_program(number: int) -> None:
    # The shell takes the terminal back only when its own child stops. Stopping would discard a
    # SIGCONT that is already waiting, and no second one would come.
    if signal.SIGCONT not in signal.sigpending():
        raise_by_default_action(number)
