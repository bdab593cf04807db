"""The stacks of a process, of which a file defines only those that its rows use.

A recursion that branches has a new stack for nearly every allocation. So a size cap must drop
stacks with their rows, and a file must be able to define one again if it comes back.
"""

import linecache
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
import pyarrow
from numpy.typing import NDArray

from gpuheap._base.frames import library_of
from gpuheap._recording.writer.columns import (
    ROWS_A_BATCH,
    Texts,
    batch_of,
    masked,
    op_column,
    with_column,
)
from gpuheap._recording.writer.ring import Rows
from gpuheap.trace.schema import Op, numbers_of

_STACK = numpy.dtype([(name, "i4") for name in ("parent", "call", "site")])
_TEXTS_OF_A_CALL = "library", "file", "name", "source"
_CALL = numpy.dtype([(name, "i4") for name in (*_TEXTS_OF_A_CALL, "line", "site")])
_LONGEST_SOURCE = 400


class Stacks:
    """Holds the stacks under the process's own numbers, which rise from 1 without gaps."""

    def __init__(self) -> None:
        self._stacks = numpy.zeros(1, _STACK)
        self._calls = numpy.zeros(1, _CALL)
        self._call_numbers: dict[tuple[str, str, int], int] = {}
        self._texts = Texts()

    def learn(self, frames: Rows, texts: list[str]) -> None:
        if len(frames) == 0:
            return
        stack, parent = frames["stack"], frames["block"]
        places = zip(*(frames[key].tolist() for key in ("address", "text", "nbytes")), strict=True)
        calls = [self._call(texts[file], texts[function], line) for file, function, line in places]
        self._stacks = _with_room_for(self._stacks, int(stack[-1]))
        self._stacks["parent"][stack], self._stacks["call"][stack] = parent, calls
        site, own_site = self._stacks["site"], self._calls["site"][calls]
        site[stack] = own_site
        # These go one by one, since the parent of a library's frame may be another such frame.
        in_library = own_site == 0
        for inner, outer in zip(stack[in_library], parent[in_library], strict=True):
            site[inner] = site[outer]

    def parents(self, stacks: NDArray[Any]) -> NDArray[Any]:
        parents: NDArray[Any] = self._stacks["parent"][stacks]
        return parents

    def site_column(self, stacks: NDArray[Any]) -> pyarrow.DictionaryArray:
        return self._texts.column(self._stacks["site"][stacks])

    def call_columns(self, stacks: NDArray[Any]) -> dict[str, pyarrow.Array]:
        calls = self._calls[self._stacks["call"][stacks]]
        columns = {name: self._texts.column(calls[name]) for name in _TEXTS_OF_A_CALL}
        return columns | {"line": pyarrow.array(calls["line"])}

    def _call(self, file: str, function: str, line: int) -> int:
        if (call := self._call_numbers.get((file, function, line))) is None:
            call = self._call_numbers[file, function, line] = len(self._call_numbers)
            library, number = library_of(file), self._texts.number
            source, site = (None, None) if library else (_source_of(file, line), f"{file}:{line}")
            self._calls = _with_room_for(self._calls, call)
            self._calls[call] = *map(number, (library, file, function, source)), line, number(site)
        return call


class Numbering:
    """The stacks that one file has defined, and their numbers there."""

    def __init__(self, stacks: Stacks) -> None:
        self._stacks = stacks
        self._in_file = numpy.zeros(1, "i4")  # 0 for one that is not defined.
        self._in_process = numpy.zeros(1, "i4")
        self._last = 0

    def for_file(self, events: pyarrow.RecordBatch) -> Iterator[pyarrow.RecordBatch]:
        """Yield the `frame` rows that the events lack, and then the events."""
        used = numbers_of(events, "stack")
        new = self._define(used)
        for first in range(0, len(new), ROWS_A_BATCH):
            yield self._frames(new[first : first + ROWS_A_BATCH], events["time_ns"][0].as_py())
        yield with_column(events, "stack", masked(self._in_file[used], "stack", used > 0))

    def from_file(self, batch: pyarrow.RecordBatch) -> pyarrow.RecordBatch | None:
        """Undo `for_file`. A batch that has no events gives None."""
        if len(batch) == 0 or batch["op"].indices[0].as_py() == Op.FRAME:
            return None
        used = numbers_of(batch, "stack")
        return with_column(batch, "stack", masked(self._in_process[used], "stack", used > 0))

    def _define(self, used: NDArray[Any]) -> NDArray[Any]:
        """Return the stacks that are new among these and their ancestors, each after its parent."""
        self._in_file = _with_room_for(self._in_file, int(used.max(initial=0)))
        levels = [used[:0]]
        while len(level := numpy.unique(used[(self._in_file[used] == 0) & (used > 0)])) > 0:
            levels.append(level)
            self._in_file[level] = -1  # Seen, and numbered below.
            used = self._stacks.parents(level)
        new = numpy.sort(numpy.concatenate(levels))
        numbers = self._last + 1 + numpy.arange(len(new))
        self._last += len(new)
        self._in_process = _with_room_for(self._in_process, self._last)
        self._in_file[new], self._in_process[numbers] = numbers, new
        return new

    def _frames(self, stacks: NDArray[Any], time_ns: int) -> pyarrow.RecordBatch:
        parents = self._in_file[self._stacks.parents(stacks)]
        columns = {
            "time_ns": pyarrow.array(numpy.full(len(stacks), time_ns)),
            "op": op_column(numpy.full(len(stacks), Op.FRAME)),
            "stack": pyarrow.array(self._in_file[stacks]),
            "parent": masked(parents, "parent", parents > 0),
        }
        return batch_of(columns | self._stacks.call_columns(stacks))


def _with_room_for(table: NDArray[Any], index: int) -> NDArray[Any]:
    if index < len(table):
        return table
    larger = numpy.zeros(2 * index, table.dtype)
    larger[: len(table)] = table
    return larger


def _source_of(file: str, line: int) -> str | None:
    """Return the text of a line. The trace carries it, since it may be read on another machine."""
    # A program may come from a pipe or a device, and reading that would take the job's input.
    try:
        if file.startswith(("/dev/", "/proc/")) or Path(file).is_fifo():
            return None
        text = linecache.getline(file, line).strip()[:_LONGEST_SOURCE]
    except (OSError, ValueError):  # `compile` takes any text for the name of a file.
        return None
    return text.encode(errors="backslashreplace").decode() or None
