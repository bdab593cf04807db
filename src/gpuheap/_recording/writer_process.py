"""The process that writes traces, as seen by the one that starts it.

A process of its own costs the job neither its GIL nor an import of Arrow, and outlives a kill.
"""

import _socket  # A job may have a `socket.py` of its own.
import contextlib
import ctypes
import fcntl
import json
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal, Self

from gpuheap import _core
from gpuheap._base.sizes import Size, format_size, parse_size
from gpuheap._outputs import Outputs, for_another_process, marked, own_descriptor
from gpuheap.errors import Error, InvalidArgumentError

SMALLEST_CAP = 2**16
WRITER_FAILED = "The process that writes the trace has failed, so the trace may be incomplete."

_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37
_MILLISECONDS_BETWEEN_WAKINGS = 500

# A job may wait for all its children, so its writer is a grandchild whose parent ends at once.
_DETACH = "import os; os.fork() and os._exit(0)"
# The link lets a job find the writer's process, and see whether it is stopped. The job's search
# path is added last: Arrow may be there, but the job's modules must not shadow those that Arrow
# needs.
_START = """
import os, sys
os.symlink("/proc/" + os.readlink("/proc/self"), sys.argv[2] + "/writer")
sys.path += sys.argv[3:]
from gpuheap._recording.writer.server import main
main()
"""


class WriterProcess:
    """Serves `folder`, where each recorded process hands over its ring, until it is closed."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        max_size: Size | None,
        *,
        records: Literal["this process", "children"],
        observed: bool = False,
        outputs: Outputs | None = None,
    ) -> None:
        cap = None if max_size is None else parse_size(max_size)
        if cap is not None and cap < SMALLEST_CAP:
            raise InvalidArgumentError(f"A trace needs at least {format_size(SMALLEST_CAP)}.")
        records_self = records == "this process"
        trace = for_another_process(path)
        main = trace if records_self else _path_for_this_rank(trace)
        option, given = "record" if records_self else "-o", Path(path)
        (outputs or Outputs()).claim_traces(option, given, given if main == trace else main)
        self._made = None if os.path.lexists(main) else main
        claim = _claim(main)
        self.written: list[str] = []
        self.failed = False
        self._owner = os.getpid()
        self._warns = records_self
        self.folder, lock, listener = _make_folder()
        options = {  # See `Options` in writer/server.py.
            "folder": self.folder,
            "path": str(trace),
            "main_path": str(main),
            "max_size": cap,
            "observed": observed,
            "starter": self._owner,
            "records_starter": records_self,
            "origin_ns": time.monotonic_ns(),
            "started": time.time(),
            "listener": listener.fileno(),
            "claim": claim.fileno(),
        }
        search_path = [entry for entry in sys.path if isinstance(entry, str)]
        inherited = [lock, listener.fileno(), claim.fileno(), *filter(None, [own_descriptor(main)])]
        code = _DETACH + _START if records_self else _START
        command = [sys.executable, "-P", "-c", code, json.dumps(options), self.folder, *search_path]
        try:
            with _adopting_no_orphans():
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    bufsize=0,
                    pass_fds=inherited,
                    # Neither Ctrl-C nor a launcher's kill then reaches the writer.
                    start_new_session=True,
                    env=_environment_without_gpuheap(),
                )
                if records_self:
                    self._process.wait()
        finally:
            os.close(lock)
            listener.close()
            claim.close()

    def wait_until_ready(self) -> None:
        assert self._process.stdout is not None
        if not self._process.stdout.readline():
            raise Error("The process that writes the trace did not start. It has said why above.")

    def abandon(self) -> None:
        """Stop for a job that never began, so that no empty trace replaces an earlier one."""
        self._process.kill()
        if self._made is not None:
            self._made.unlink(missing_ok=True)

    def close(self) -> None:
        """Wait until all that was recorded is written."""
        if os.getpid() != self._owner:
            return
        said = self._ask_to_finish()
        shutil.rmtree(self.folder, ignore_errors=True)
        # The last reply decides, since the writer's exit status is lost where SIGCHLD is ignored.
        self.failed = not said.endswith(b"}\n")
        problems = [WRITER_FAILED]
        if not self.failed:
            outcome = json.loads(said.splitlines()[-1])
            self.written, problems = outcome["written"], outcome["problems"]
        for problem in problems if self._warns else []:
            warnings.warn(problem, RuntimeWarning, stacklevel=5)

    def _ask_to_finish(self) -> bytes:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None
        assert replies is not None
        # Closing the pipe would not do, since forked children may hold it open.
        with requests, contextlib.suppress(BrokenPipeError):
            requests.write(b"finish\n")
        said, poller = b"", select.poll()
        poller.register(replies)
        with replies:
            while not said.endswith(b"}\n"):
                if not poller.poll(_MILLISECONDS_BETWEEN_WAKINGS):
                    # A writer that somebody has stopped would never answer.
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(self._process.pid, signal.SIGCONT)
                elif more := replies.read(2**16):
                    said += more
                else:
                    break
        self._process.wait()
        return said

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _make_folder() -> tuple[str, int, _socket.socket]:
    """Return the folder, a lock that shows a job that the writer lives, and the socket."""
    try:
        with contextlib.ExitStack() as on_failure:
            folder = tempfile.mkdtemp(prefix="gpuheap-recording-")
            on_failure.callback(shutil.rmtree, folder, ignore_errors=True)
            lock = os.open(folder, os.O_RDONLY)
            on_failure.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX)
            listener = _socket.socket(_socket.AF_UNIX)
            on_failure.callback(listener.close)
            listener.bind(f"/proc/self/fd/{lock}/socket")  # The folder's own path may be too long.
            listener.listen(_socket.SOMAXCONN)
            on_failure.pop_all()
    except OSError as error:
        raise Error(f"Cannot set up a recording in the temporary folder: {error}.") from None
    return folder, lock, listener


@contextlib.contextmanager
def _adopting_no_orphans() -> Iterator[None]:
    """A job that has asked for its orphaned descendants would get the writer back as a child."""
    prctl, adopts = ctypes.CDLL(None).prctl, ctypes.c_int()
    prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(adopts))
    prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(adopts.value))


def _path_for_this_rank(trace: Path) -> Path:
    """A launcher may start one `gpuheap run` a rank, all with the same path."""
    rank = re.search(r"-rank([1-9]\d*)-pid\d+$", _core.process_label())
    return trace if rank is None else marked(trace, f".rank{rank[1]}")


def _claim(trace: Path) -> BinaryIO:
    """Open and lock the trace, so that a wrong path fails before a long job and not after it.

    The file is not truncated, since another recording may be writing it.
    """
    try:
        file = trace.open("ab")
    except OSError as error:
        raise InvalidArgumentError(f"Cannot write {str(trace)!r}: {error.strerror}.") from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise InvalidArgumentError(
            f"Another recording is writing {str(trace)!r}. Give each a path of its own."
        ) from None
    except OSError:
        pass  # The file system has no locks.
    return file


def _environment_without_gpuheap() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.startswith("GPUHEAP_")}
    boot = str(Path(__file__).parents[1] / "_launching" / "boot")
    search_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return kept | {"PYTHONPATH": os.pathsep.join(e for e in search_path if e not in ("", boot))}
