"""Text for people. Paths, ids and notes come from outside, so all of it is escaped."""

import sys
from typing import TextIO

from gpuheap._base.text import printable


def say(message: str) -> None:
    """Write a line to standard error, marked so that it stands out from a program's own."""
    try:
        write_line(f"gpuheap: {message}", sys.stderr)
    except OSError:
        # A broken standard error must not prevent the JSON result, or change the exit status when
        # Python flushes the stream at exit.
        sys.stderr = None


def say_lines(text: str) -> None:
    """Write several lines. The line breaks must be gpuheap's own, since they are not escaped."""
    for line in text.split("\n"):
        say(line)


def write_line(text: str, stream: TextIO | None) -> None:
    if stream is not None:
        encoding = stream.encoding or "utf-8"
        line = printable(text).encode(encoding, "backslashreplace").decode(encoding)
        print(line, file=stream, flush=True)
