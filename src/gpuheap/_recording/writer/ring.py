"""The writer's end of a ring of rows. cpp/record/ring.hpp has the job's."""

import ctypes
import mmap
import os
import time

import numpy
from numpy.typing import NDArray

from gpuheap.trace.schema import Op

FORGET_TEXTS, TEXT = 0xFE, 0xFF

ROW = numpy.dtype(
    [
        *[(name, "i8") for name in ("time_ns", "block")],
        ("address", "u8"),
        ("nbytes", "i8"),
        ("stream", "u8"),
        *[(name, "i4") for name in ("stack", "text", "heap")],
        ("device", "i2"),
        *[(name, "u1") for name in ("op", "library")],
        ("by_collector", "u8"),
    ]
)
Rows = NDArray[numpy.void]

_CAUSE_AT, _COMMAND_AT, _HEADER_BYTES = 129, 192, 4096
_GAVE_UP_AT = 128
_WRITTEN, _READ, _REFUSED = 0, 8, 9  # These positions count 64-bit words.

# Python's own `mmap` keeps a descriptor for each mapping, and a job may have hundreds of processes.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def end_row() -> Rows:
    row = numpy.zeros(1, ROW)
    row["op"], row["time_ns"] = Op.END, time.monotonic_ns()
    return row


class Ring:
    def __init__(self, file: int) -> None:
        nbytes, access = os.fstat(file).st_size, mmap.PROT_READ | mmap.PROT_WRITE
        self._address = _libc.mmap(None, nbytes, access, mmap.MAP_SHARED, file, 0)
        if self._address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        # The memory is read through NumPy, which loads and stores each word whole.
        memory = memoryview((ctypes.c_ubyte * nbytes).from_address(self._address))
        self._bytes = numpy.frombuffer(memory, "u1")
        self._words = self._bytes[:_HEADER_BYTES].view("u8")
        self._rows = self._bytes[_HEADER_BYTES:].reshape(-1, ROW.itemsize)
        self.capacity = len(self._rows)
        self.command = tuple(self._text(_COMMAND_AT, _HEADER_BYTES).split("\0"))

    def waiting(self) -> int:
        return int(self._words[_WRITTEN] - self._words[_READ])

    def take(self, most: int) -> Rows:
        first = int(self._words[_READ]) % self.capacity
        rows = self._rows[first : first + min(self.waiting(), most)].copy()
        self._words[_READ] += numpy.uint64(len(rows))
        return numpy.frombuffer(rows, ROW)

    def cause_of_giving_up(self) -> str | None:
        """Why the job has stopped adding rows, if it has."""
        return self._text(_CAUSE_AT, _COMMAND_AT) if self._bytes[_GAVE_UP_AT] else None

    def close(self) -> None:
        self._words[_REFUSED] = 1
        nbytes = len(self._bytes)
        del self._bytes, self._words, self._rows
        _libc.munmap(self._address, nbytes)

    def _text(self, begin: int, end: int) -> str:
        return self._bytes[begin:end].tobytes().rstrip(b"\0").decode(errors="backslashreplace")
