"""The process that writes traces, as seen by the one that starts it.

A process of its own costs the job neither its GIL nor an import of Arrow, and outlives a kill.
"""

import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import BinaryIO, Literal, Self

from gpuheap import _core
from gpuheap.errors import Error, InvalidArgumentError
from gpuheap.outputs import Outputs, for_another_process, marked, own_descriptor
from gpuheap.sizes import Size, format_size, parse_size

SMALLEST_CAP = 2**16
WRITER_FAILED = "The process that writes the trace has failed, so the trace may be incomplete."

# The job's search path comes last: it may be where Arrow is, and must not shadow what Arrow needs.
_START = "import sys; sys.path += sys.argv[2:]; from gpuheap.trace.writing.main import main; main()"


class WriterProcess:
    """Serves `folder`, where each recorded process puts a ring of rows, until it is closed."""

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
        trace = for_another_process(path)
        main = trace if records == "this process" else _path_for_this_rank(trace)
        option = "record" if records == "this process" else "-o"
        (outputs or Outputs()).claim_traces(
            option, Path(path), Path(path) if main == trace else main
        )
        self._made = None if os.path.lexists(main) else main
        claim = _claim(main)
        self.written: list[str] = []
        self.failed = False
        self._owner = os.getpid()
        self._warns = records == "this process"
        self.folder = tempfile.mkdtemp(prefix="gpuheap-recording-")
        orders = {  # See `Orders` in trace/writing/service.py.
            "folder": self.folder,
            "path": str(trace),
            "main_path": str(main),
            "max_size": cap,
            "observed": observed,
            "starter": self._owner,
            "records_starter": records == "this process",
            "origin_ns": time.monotonic_ns(),
            "started": time.time(),
        }
        search_path = [entry for entry in sys.path if isinstance(entry, str)]
        # The writer inherits both locks. By this one a job can tell whether it still lives.
        lock = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, json.dumps(orders), *search_path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                pass_fds=[lock, claim.fileno(), *filter(None, [own_descriptor(main)])],
                start_new_session=True,  # Out of reach of Ctrl-C, and of a launcher's kill.
                env=_environment_without_gpuheap(),
            )
        finally:
            os.close(lock)
            claim.close()

    def wait_until_ready(self) -> None:
        assert self._process.stdout is not None
        if not self._process.stdout.readline():
            raise Error("The process that writes the trace did not start. It has said why above.")

    def abandon(self) -> None:
        """For a job that never began, so that no empty trace takes the place of an earlier one."""
        self._process.kill()
        if self._made is not None:
            self._made.unlink(missing_ok=True)

    def close(self) -> None:
        """Wait until all that was recorded is written."""
        if os.getpid() != self._owner:
            return
        # A word, since forked children may hold the pipe open.
        said, _ = self._process.communicate(b"finish\n")
        shutil.rmtree(self.folder, ignore_errors=True)
        self.failed = not said.endswith(b"}\n")  # Its status is lost where SIGCHLD is ignored.
        problems = [WRITER_FAILED]
        if not self.failed:
            outcome = json.loads(said.splitlines()[-1])
            self.written, problems = outcome["written"], outcome["problems"]
        for problem in problems if self._warns else []:
            warnings.warn(problem, RuntimeWarning, stacklevel=5)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _path_for_this_rank(trace: Path) -> Path:
    """A launcher may start one `gpuheap run` a rank, all with the same path."""
    rank = re.search(r"-rank([1-9]\d*)-pid\d+$", _core.process_label())
    return trace if rank is None else marked(trace, f".rank{rank[1]}")


def _claim(trace: Path) -> BinaryIO:
    """Find out now, before a job of days, and without harm to a trace that is being written."""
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
    boot = str(Path(__file__).with_name("_boot"))
    search_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return kept | {"PYTHONPATH": os.pathsep.join(e for e in search_path if e not in ("", boot))}
