"""Runs the `gpuheap` command in a fork of a process that has already imported it.

Importing the command line takes longer than most of the tests' programs do. Each run still has a
process of its own, but that inherits its limits, umask and signals from the server, not the test.
The server never loads CUDA, which would not survive a fork, so tests on a GPU can use it too.
"""

import functools
import gc
import importlib
import io
import json
import os
import signal
import socket
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, suppress

# Any other variable may be read as a process starts, so each set of them has its own server.
SET_FOR_EACH_RUN = {"PYTEST_CURRENT_TEST", "TMPDIR"}
# Arrow starts threads, which would take the signals that are meant for a supervisor.
READ_TRACES = {"report", "replay"}
LONGEST_MESSAGE = 1 << 17


def run_warm(words, environment):
    """Like `subprocess.run` with captured text, in the current folder."""
    lasting = frozenset(item for item in environment.items() if item[0] not in SET_FOR_EACH_RUN)
    passing = {name: environment[name] for name in SET_FOR_EACH_RUN & environment.keys()}
    server = _server_with(lasting, bool(READ_TRACES.intersection(words[:1])))
    return server.run(list(map(os.fsdecode, words)), passing)


class _Server:
    def __init__(self, environment, with_arrow):
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno()), str(with_arrow)],
                env=dict(environment),
                pass_fds=[theirs.fileno()],
                stdout=subprocess.DEVNULL,
                process_group=0,
            )
        self._stop = weakref.finalize(self, _kill, self._process, self._channel)

    def run(self, words, variables):
        reading, writing = zip(os.pipe(), os.pipe(), strict=True)
        with ThreadPoolExecutor() as threads:
            outputs = threads.map(_read_to_the_end, reading)
            try:
                self._send([words, variables, os.getcwd()], writing)  # noqa: PTH109
                return subprocess.CompletedProcess(words, int(self._channel.recv(16)), *outputs)
            except BaseException:
                # The test has timed out or was interrupted, and the command may still be running.
                self._stop()
                _server_with.cache_clear()
                raise

    def _send(self, request, descriptors):
        try:
            socket.send_fds(self._channel, [json.dumps(request).encode()], descriptors)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)


_server_with = functools.lru_cache(maxsize=8)(_Server)


def _kill(server, channel):
    with server, channel:
        os.killpg(server.pid, signal.SIGKILL)


def _read_to_the_end(descriptor):
    with os.fdopen(descriptor) as pipe:
        return pipe.read()


def _fork_for_each_request(channel):
    """Return in each child, with its request and its outputs."""
    while True:
        request, outputs, _, _ = socket.recv_fds(channel, LONGEST_MESSAGE, 2)
        if not request:
            sys.exit()
        if (child := os.fork()) == 0:
            return json.loads(request), outputs
        for descriptor in outputs:
            os.close(descriptor)
        channel.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _serve(descriptor, with_arrow):
    from gpuheap.cli import main

    if with_arrow:
        importlib.import_module("gpuheap.cli.reporting")
    # Typer imports much of itself, and Pydantic, only as it reads the value of an option.
    sys.argv[1:] = ["check", "--html", "no program follows"]
    with suppress(SystemExit), redirect_stderr(io.StringIO()):
        main()
    gc.freeze()  # Or each fork would copy most of this process as it collects.
    with socket.socket(fileno=descriptor) as channel:
        (words, variables, folder), outputs = _fork_for_each_request(channel)
    for standard, output in enumerate(outputs, 1):
        os.dup2(output, standard)
        os.close(output)
    os.environ.update(variables)
    os.chdir(folder)
    sys.path.insert(0, folder)  # As `python -m gpuheap` does.
    importlib.invalidate_caches()
    sys.argv[1:] = words
    main()


if __name__ == "__main__":
    _serve(int(sys.argv[1]), sys.argv[2] == "True")
