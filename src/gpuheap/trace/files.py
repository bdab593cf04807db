"""What the readers of tables and of recordings both do with a file.

This module does without Arrow, which takes longer to import than most tables take to read.
"""

import io
import os
from pathlib import Path

from gpuheap.trace.events import TraceError

STREAM_MAGIC = b"\xff\xff\xff\xff"


def is_recording(path: str | os.PathLike[str]) -> bool:
    """Whether a file begins as a recording does. A pipe is not tested, which would consume it."""
    try:
        if not Path(path).is_file():
            return False
        with Path(path).open("rb") as file:
            return file.read(len(STREAM_MAGIC)) == STREAM_MAGIC
    except OSError:
        return False


def open_file(path: str | os.PathLike[str]) -> io.BufferedReader:
    try:
        return Path(path).open("rb")
    except OSError as error:
        raise TraceError(f"Cannot open the file: {error.strerror}.", path=os.fspath(path)) from None


def share_read(file: io.BufferedReader) -> float | None:
    """Return how much of the file has been read, from 0 to 1, or None for a pipe."""
    if file.closed:
        return 1.0
    size = os.fstat(file.fileno()).st_size
    return file.tell() / size if size and file.seekable() else None
