"""The contents of the host driver's memory, kept as a table so that a large array costs little."""

import ctypes
import errno
import itertools
import os
from array import array
from collections.abc import Callable

from support import MiB

PAGE_BYTES = 2 * MiB
TAG_BYTES = 8
GARBAGE = -1  # No program writes it.

Run = tuple[int, int, int]  # Where it begins and ends in its page, and the number in its words.

_new_tags = itertools.count(1)  # For the whole process, since pinned pages may outlive a program.


class UnmappedError(Exception):
    pass


class Memory:
    """Knows a page by a tag in its first word, which is the same through all its addresses.

    Nothing else writes to the real memory. A page that the driver has just made holds zeros, so it
    gets a new tag. Only system calls touch the tags, so an unmapped address is no crash.
    """

    def __init__(self) -> None:
        self._file = os.memfd_create("tags")
        self._runs: dict[int, list[Run]] = {}

    def close(self) -> None:
        os.close(self._file)

    def write(self, address: int, nbytes: int, value: int) -> None:
        for tag, begin, end in self._pieces(address, nbytes):
            runs = [(begin, end, value)]
            for first, last, old in self._runs.get(tag, ()):
                if first < begin:
                    runs.append((first, min(last, begin), old))
                if last > end:
                    runs.append((max(first, end), last, old))
            self._runs[tag] = runs

    def read(self, address: int, nbytes: int) -> int:
        """Return the number that all the words hold, or `GARBAGE`."""
        values = set()
        for tag, begin, end in self._pieces(address, nbytes):
            for first, last, value in self._runs.get(tag, ()):
                if first < end and last > begin:
                    values.add(value)
                    nbytes -= min(last, end) - max(first, begin)
        return values.pop() if len(values) == 1 and nbytes == 0 else GARBAGE

    def _pieces(self, address: int, nbytes: int) -> list[tuple[int, int, int]]:
        end = address + nbytes
        pages = range(address - address % PAGE_BYTES, end, PAGE_BYTES)
        words = [ctypes.c_uint64.from_address(page) for page in pages]
        self._transfer(os.pwritev, words)
        tags = array("Q", os.pread(self._file, len(words) * TAG_BYTES, 0))
        if 0 in tags:
            tags = array("Q", [tag or next(_new_tags) for tag in tags])
            os.pwrite(self._file, tags, 0)
            self._transfer(os.preadv, words)
        return [
            (tag, max(address - page, 0), min(end - page, PAGE_BYTES))
            for page, tag in zip(pages, tags, strict=True)
        ]

    def _transfer(self, system_call: Callable[..., int], words: list[ctypes.c_uint64]) -> None:
        try:
            if system_call(self._file, words, 0) == len(words) * TAG_BYTES:
                return
        except OSError as error:
            if error.errno != errno.EFAULT:
                raise
        raise UnmappedError
