"""When the host may touch an arena: one call at a time, after the device, with the memory held."""

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator

from gpuheap import _core
from gpuheap.arenas.pages import Pages
from gpuheap.errors import Error, InvalidArgumentError

# How often a call goes back for frees that were queued meanwhile. The next call does the rest.
_LATE_ROUNDS = 2


class Gate:
    """Grants calls access one at a time, and queues the frees that come when it cannot."""

    def __init__(
        self, heap: _core.Heap, pages: Pages, free_blocks: Callable[[list[int]], None]
    ) -> None:
        self._heap = heap
        self._driver = _core.open_driver(heap.driver, heap.device)
        self._free_blocks = free_blocks
        self._open: Pages | None = pages
        # This keeps the memory mapped during an access. It is not a local variable, since a
        # traceback would keep that alive.
        self._hold: tuple[Pages, _core.Claim] | None = None
        self._lock = threading.RLock()
        self._busy = False  # The collector can call `free` in the middle of any other call.
        self._serials = itertools.count()
        self._queued: collections.deque[tuple[int, int]] = collections.deque()

    @property
    def closed(self) -> bool:
        pages = self._open
        return pages is None or not pages.usable

    @property
    def open_pages(self) -> Pages:
        """The pages, for a use that does not touch their memory and so needs no access."""
        if self.closed or (pages := self._open) is None:
            raise self._closed_error()
        return pages

    @property
    def held_pages(self) -> Pages:
        """The pages, during an access. They stay mapped to its end, even if the heap closes."""
        assert self._hold is not None
        return self._hold[0]

    def close(self) -> None:
        self._open = None

    @contextlib.contextmanager
    def first_access(self) -> Iterator[None]:
        """Grant access without waiting for the device, since no kernel knows a new arena yet."""
        with self._exclusive() as granted:
            if not granted:
                raise self._closed_error()
            yield

    @contextlib.contextmanager
    def access(self) -> Iterator[None]:
        with self.access_if_possible() as granted:
            if not granted and self.closed:
                raise self._closed_error()
            if not granted:
                raise Error(
                    "An arena cannot wait for the device in a stream's function, during a graph "
                    "capture, or inside another call to it. Only free() and close() work there."
                )
            yield

    @contextlib.contextmanager
    def access_if_possible(self) -> Iterator[bool]:
        with self._after_device() as granted:
            yield granted
        if granted:
            self._catch_up()

    def queue_frees(self, pointers: Iterable[int]) -> None:
        serial = next(self._serials)
        self._queued.extend([(serial, ptr) for ptr in pointers])

    def free_soon(self, ptr: int) -> None:
        self.queue_frees([ptr])
        self._catch_up()

    def forget_frees(self) -> None:
        self._queued.clear()

    def _catch_up(self) -> None:
        for _ in range(_LATE_ROUNDS):
            if not self._queued:
                return
            with self._after_device() as granted:
                if not granted:
                    return

    @contextlib.contextmanager
    def _after_device(self) -> Iterator[bool]:
        """Wait for the device, gain access, and carry out the frees queued before the wait."""
        began = next(self._serials)
        if self.closed or not _core.wait_for_device(self._driver):
            yield False
            return
        with self._exclusive() as granted:
            if granted:
                queued = [self._queued.popleft() for _ in range(len(self._queued))]
                self._queued.extend([entry for entry in queued if entry[0] > began])
                self._free_blocks([ptr for serial, ptr in queued if serial < began])
            yield granted

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[bool]:
        ended = []
        try:
            with self._lock:
                if self._busy:
                    yield False
                    return
                self._busy = True
                try:
                    yield self._take_hold()
                finally:
                    ended.append(self._hold)
                    self._hold = None
                    self._busy = False
        finally:
            # The hold is dropped outside the lock, since giving memory back waits for the device.
            ended.clear()

    def _take_hold(self) -> bool:
        try:
            self._hold = self.open_pages, _core.claim_heap(self._heap)
        except InvalidArgumentError:
            if not self.closed:
                raise
        return self._hold is not None

    def _closed_error(self) -> InvalidArgumentError:
        if self._open is None:
            return InvalidArgumentError("The arena was closed.")
        return InvalidArgumentError("The arena's heap was closed, or belongs to a parent process.")
