"""Text for people. Paths, ids and notes come from outside, so all of it is escaped."""

import sys
from typing import TextIO

from gpuheap._base.text import printable


def say(message: str) -> None:
    """Write a line to standard error, marked so that it stands out from a program's own."""
    try:
        write_line(f"gpuheap: {message}", sys.stderr)
    except OSError:
        # A broken stream must not cost the JSON, nor the exit status when Python flushes it.
        sys.stderr = None


def say_lines(text: str) -> None:
    """For a text whose line breaks are gpuheap's own."""
    for line in text.split("\n"):
        say(line)


def write_line(text: str, stream: TextIO | None) -> None:
    if stream is not None:
        encoding = stream.encoding or "utf-8"
        line = printable(text).encode(encoding, "backslashreplace").decode(encoding)
        print(line, file=stream, flush=True)
