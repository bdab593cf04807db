"""The writer's main loop. writer_process.py starts it, and holds the other ends of its pipes."""

import contextlib
import json
import os
import select
import shutil
import signal
import sys

from gpuheap._recording.writer.server import Options, Server, process_lives

_SECONDS_BETWEEN_LOOKS = 0.02


def main() -> None:
    # A scheduler signals all of a job's processes at once. The writer must outlast the job, since
    # the end of the trace matters most.
    for warning in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(warning, signal.SIG_IGN)
    options = Options(**json.loads(sys.argv[1]))
    server = Server(options)
    _tell_starter("ready")
    asked_to_finish = False
    while process_lives(options.starter):
        pause = 0 if server.serve() else _SECONDS_BETWEEN_LOOKS
        if select.select([sys.stdin], [], [], pause)[0]:
            asked_to_finish = bool(os.read(0, 1))
            break
    server.finish(on_request=asked_to_finish)
    shutil.rmtree(options.folder, ignore_errors=True)
    _tell_starter({"written": server.written, "problems": server.problems})


def _tell_starter(news: object) -> None:
    with contextlib.suppress(BrokenPipeError):  # The starter was killed.
        os.write(1, f"{json.dumps(news)}\n".encode())
