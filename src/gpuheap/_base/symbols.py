"""What binutils can tell of an offset in a program or a shared library."""

import atexit
import bisect
import contextlib
import functools
import itertools
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from gpuheap._base.console import say

INLINED = "(inlined)"  # In place of a name that is not known.

_MOST_READERS = 4  # Each takes two descriptors, and a trace's writer has few to spare.
_PLACE = re.compile(r"(?P<file>.+):(?P<line>[1-9]\d*)(?: \(discriminator \d+\))?")
_FUNCTION = re.compile(r"^([^\s@]+)\S* [TtWwi] ([0-9a-f]+) ([0-9a-f]+)$", re.MULTILINE)

warn_once = functools.cache(say)


class Line(NamedTuple):
    file: str
    line: int
    symbol: str


class Module(NamedTuple):
    path: str
    time_ns: int  # When the file that the process had loaded was last changed.

    def lines_at(self, offset: int) -> list[Line]:
        """Return a line, and then those that were inlined into it. Without `-g` there are none."""
        try:
            answer = _ask_addr2line(self, offset) if _is_unchanged(self) else []
        except OSError as error:
            _warn_of_tool("addr2line", error)
            return []
        lines = [
            Line(os.path.normpath(place["file"]), int(place["line"]), symbol)
            for symbol, text in zip(answer[::2], answer[1::2], strict=False)
            if (place := _PLACE.fullmatch(text))
        ]
        # For an inlined function with no symbol, addr2line gives that of the function around it.
        if lines[1:] and lines[0].symbol == self.symbol_at(offset):
            lines[0] = lines[0]._replace(symbol=INLINED)
        return lines[::-1]

    def symbol_at(self, offset: int) -> str | None:
        """addr2line would give a function that has lost its symbol the name of the one before."""
        functions = _functions_of(self)
        after = bisect.bisect(functions, offset, key=lambda function: function[0])
        return functions[after - 1][2] if after and offset < functions[after - 1][1] else None


def _is_unchanged(module: Module) -> bool:
    with contextlib.suppress(OSError):
        if Path(module.path).stat().st_mtime_ns == module.time_ns:
            return True
    warn_once(f"{module.path} was changed or removed after it was loaded, so it has no lines.")
    return False


def _warn_of_tool(tool: str, error: OSError) -> None:
    warn_once(
        f"Naming the lines and functions of native code needs `{tool}`, which cannot be run "
        f"({error.strerror}). It is in the package binutils."
    )


@functools.cache
def _functions_of(module: Module) -> list[tuple[int, int, str]]:
    """Return the start, the end and the symbol of each function, in order."""
    found: list[tuple[str, str, str]] = []
    for table in ([], ["--dynamic"]) if _is_unchanged(module) else ():
        command = ["nm", "--portability", "--defined-only", *table, module.path]
        try:
            found = found or _FUNCTION.findall(
                os.fsdecode(subprocess.run(command, capture_output=True).stdout)
            )
        except OSError as error:
            _warn_of_tool("nm", error)
    return sorted((int(at, 16), int(at, 16) + int(size, 16), name) for name, at, size in found)


# Reading a large program's debug information takes seconds, so its addr2line is kept running.
_readers: dict[Module, subprocess.Popen[bytes]] = {}


def _ask_addr2line(module: Module, offset: int) -> list[str]:
    """Return a symbol and a place for each call, innermost first."""
    running = _readers.pop(module, None)  # It goes back in as the latest.
    reader = _readers[module] = running or subprocess.Popen(
        ["addr2line", "--addresses", "--functions", "--inlines", "--exe", module.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    _stop_readers(keep=_MOST_READERS)
    assert reader.stdin is not None
    assert reader.stdout is not None
    # An answer has any number of lines, so the echo of a second address marks its end.
    os.write(reader.stdin.fileno(), f"{offset:#x}\n0\n".encode())
    lines = (os.fsdecode(line).removesuffix("\n") for line in reader.stdout)
    next((line for line in lines if re.fullmatch(f"0x0*{offset:x}", line)), None)
    return list(itertools.takewhile(lambda line: not re.fullmatch("0x0+", line), lines))


@atexit.register
def _stop_readers(keep: int = 0) -> None:
    while len(_readers) > keep:
        _readers.pop(next(iter(_readers))).communicate()
