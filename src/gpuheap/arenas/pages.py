"""The addresses of one arena, and which of them have memory.

Slabs grow up from `first_slab`, and their records grow down from the handle just below it. Page 0
is the one that holds the first slab, so the pages of records have negative numbers, and one page
may serve both.
"""

import contextlib
import itertools
import os
import weakref
from collections.abc import Iterable, Iterator

from gpuheap import _core
from gpuheap._base.sizes import format_size
from gpuheap._memory import private_ranges
from gpuheap.errors import InvalidArgumentError

PAGE_BYTES = 2 << 20
PAGE_SLABS = PAGE_BYTES // _core.SLAB_BYTES

_core.add_pressure_callback(lambda key, nbytes: private_ranges.unreserve_abandoned())


def divide_up(amount: int, unit: int) -> int:
    return -(-amount // unit)


def _record_bytes(slabs: int) -> int:
    return _core.CONTROL_BYTES + divide_up(slabs, _core.GROUP_SLABS) * _core.GROUP_RECORD_BYTES


class Pages:
    """The memory goes back to the heap when this object is collected."""

    def __init__(self, heap: _core.Heap, nbytes: int, max_bytes: int) -> None:
        private_ranges.unreserve_abandoned()
        self._heap = heap
        self._process = os.getpid()
        self._max_pages = divide_up(max_bytes, PAGE_BYTES)
        self._committed: set[int] = set()

        # Records and slabs share the first `nbytes` exactly, in units of a slab.
        units = divide_up(nbytes, PAGE_BYTES) * PAGE_SLABS
        record_units = divide_up(_record_bytes(units), _core.SLAB_BYTES)
        self._lead = record_units % PAGE_SLABS  # The units of page 0 that hold records.

        below = divide_up(_record_bytes(self._max_pages * PAGE_SLABS), PAGE_BYTES) * PAGE_BYTES
        begin, size = heap._reserve_private(below + self._max_pages * PAGE_BYTES)
        ending = weakref.finalize(self, private_ranges.abandon, heap, begin, size, self._process)
        ending.atexit = False
        self.addresses = range(begin, begin + size)
        self._page_zero = begin + below
        self.first_slab = self._page_zero + self._lead * _core.SLAB_BYTES
        self.handle = self.first_slab - _core.CONTROL_BYTES

        first = -(record_units // PAGE_SLABS)
        self._commit(range(first, first + units // PAGE_SLABS))

    @property
    def usable(self) -> bool:
        return not self._heap.closed and self._process == os.getpid()

    @property
    def held_bytes(self) -> int:
        return len(self._committed) * PAGE_BYTES

    def slab_pages(self) -> list[int]:
        return sorted(page for page in self._committed if page >= 0)

    def slabs(self) -> list[slice]:
        return list(map(self.slabs_of, self.slab_pages()))

    def slabs_of(self, page: int) -> slice:
        first = page * PAGE_SLABS - self._lead
        return slice(max(first, 0), first + PAGE_SLABS)

    def pages_under(self, address: int, nbytes: int) -> range:
        offset = address - self._page_zero
        return range(offset // PAGE_BYTES, divide_up(offset + nbytes, PAGE_BYTES))

    def add(self, nbytes: int) -> list[int]:
        """Commit the lowest pages that lack memory, and their records. Return the slabs' pages."""
        count = divide_up(nbytes, PAGE_BYTES)
        self._require_room(count)
        if count == 0:
            return []
        lacking = itertools.filterfalse(self._committed.__contains__, itertools.count())
        added = list(itertools.islice(lacking, count))
        records = _record_bytes(self.slabs_of(added[-1]).stop)
        wanted = {*added, *self.pages_under(self.first_slab - records, records)} - self._committed
        self._commit(wanted)
        return added

    def release(self, pages: Iterable[int]) -> None:
        for stretch in _stretches(pages):
            self._heap._release_private(*self._span(stretch))
            self._committed.difference_update(stretch)

    def _require_room(self, pages: int) -> None:
        if len(self.slab_pages()) + pages > self._max_pages:
            raise InvalidArgumentError(
                f"The arena holds {format_size(self.held_bytes)} and cannot grow by "
                f"{format_size(pages * PAGE_BYTES)}: its max_size is "
                f"{format_size(self._max_pages * PAGE_BYTES)}."
            )

    def _commit(self, pages: Iterable[int]) -> None:
        """Give memory to all of the pages or, on an error, to none."""
        with contextlib.ExitStack() as undo:
            for stretch in _stretches(pages):
                undo.callback(self.release, stretch)
                self._heap._commit_private(*self._span(stretch), PAGE_BYTES)
                self._committed.update(stretch)
            undo.pop_all()

    def _span(self, pages: range) -> tuple[int, int]:
        return self._page_zero + pages.start * PAGE_BYTES, len(pages) * PAGE_BYTES


def _stretches(pages: Iterable[int]) -> Iterator[range]:
    for _, pairs in itertools.groupby(enumerate(sorted(pages)), lambda pair: pair[1] - pair[0]):
        stretch = [page for _, page in pairs]
        yield range(stretch[0], stretch[-1] + 1)
