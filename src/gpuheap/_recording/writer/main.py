"""gpuheap/_recording/writer_process.py starts this, and is the other end of both pipes."""

import contextlib
import json
import os
import select
import shutil
import signal
import sys

from gpuheap._recording.writer.service import Orders, Service, process_lives

_SECONDS_BETWEEN_LOOKS = 0.02


def main() -> None:
    # A scheduler warns all of a job's processes at once, and the end of the trace matters most.
    for warning in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(warning, signal.SIG_IGN)
    orders = Orders(**json.loads(sys.argv[1]))
    service = Service(orders)
    _tell_starter("ready")
    asked_to_finish = False
    while process_lives(orders.starter):
        pause = 0 if service.serve() else _SECONDS_BETWEEN_LOOKS
        if select.select([sys.stdin], [], [], pause)[0]:
            asked_to_finish = bool(os.read(0, 1))
            break
    service.finish(on_request=asked_to_finish)
    shutil.rmtree(orders.folder, ignore_errors=True)
    _tell_starter({"written": service.written, "problems": service.problems})


def _tell_starter(news: object) -> None:
    with contextlib.suppress(BrokenPipeError):  # It was killed.
        os.write(1, f"{json.dumps(news)}\n".encode())
