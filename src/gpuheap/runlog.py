"""What the processes of a job leave in a folder, for the summary of `gpuheap run`."""

import contextlib
import os
import struct
from pathlib import Path
from typing import NamedTuple

from gpuheap.settings import RUN_DIRECTORY_VARIABLE

_RECORD = struct.Struct("=12Q")  # Ledger::Record in cpp/heap/ledger.hpp


class HeapRecord(NamedTuple):
    pid: int
    driver: str
    device: int
    shared: bool
    allocations: int
    peak_live_bytes: int
    peak_held_bytes: int
    stitched_allocations: int


class RunLog(NamedTuple):
    heaps: list[HeapRecord]
    notes: list[str]


def note(text: str) -> bool:
    """Add a line to the summary. Return False if there will be no summary."""
    if directory := os.environ.get(RUN_DIRECTORY_VARIABLE):
        # The folder is gone if this process has outlived its `gpuheap run`.
        with contextlib.suppress(OSError), Path(directory, "notes").open("ab") as notes:
            notes.write(" ".join(text.split()).encode(errors="backslashreplace") + b"\n")
            return True
    return False


def read(directory: Path) -> RunLog:
    contents = (path.read_bytes() for path in directory.glob("heap-*"))
    heaps = sorted(_unpack(record) for record in contents if len(record) == _RECORD.size)
    notes = directory / "notes"
    lines = notes.read_text("utf-8", errors="replace").splitlines() if notes.exists() else []
    return RunLog(heaps, list(dict.fromkeys(lines)))


def _unpack(record: bytes) -> HeapRecord:
    pid, on_cuda, device, shared, *stats = _RECORD.unpack(record)
    _, peak_live, _, peak_held, _, allocations, stitched, _ = stats
    driver = "cuda" if on_cuda else "host"
    return HeapRecord(
        pid, driver, device, bool(shared), allocations, peak_live, peak_held, stitched
    )
