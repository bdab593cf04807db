"""Play events through a heap, checking the heap's answers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gpuheap.errors import Error, OutOfMemoryError
from gpuheap.trace.events import DEFAULT_STREAM, Event
from gpuheap.trace.ranges import DisjointRanges

if TYPE_CHECKING:
    from gpuheap import Buffer, Heap, Stream

_FEWEST_EVENTS_BETWEEN_VALIDATIONS = 1024


def replay(events: Iterable[Event], heap: Heap) -> None:
    """Play the events in order, then free the blocks that they leave live.

    Raises OutOfMemoryError if a block does not fit, and Error if live blocks overlap.
    """
    player = _Player(heap)
    next_validation = _FEWEST_EVENTS_BETWEEN_VALIDATIONS
    try:
        for played, event in enumerate(events):
            if event.op == "alloc":
                player.allocate(event)
            else:
                player.free(event)
            # Stitched blocks are aliases, so only the heap can tell whether two addresses share
            # memory. Validating visits every live block, so as many events pass before the next.
            if played == next_validation:
                heap.validate()
                next_validation += max(len(player.live), _FEWEST_EVENTS_BETWEEN_VALIDATIONS)
        heap.validate()
    finally:
        player.free_all()


class _Player:
    def __init__(self, heap: Heap) -> None:
        self.live: dict[int, Buffer] = {}
        self._heap = heap
        self._streams: dict[int, Stream | None] = {DEFAULT_STREAM: None}
        self._addresses = DisjointRanges()

    def allocate(self, event: Event) -> None:
        if event.stream not in self._streams:
            self._streams[event.stream] = self._heap.stream()
        try:
            buffer = self._heap.alloc(event.nbytes, stream=self._streams[event.stream])
        except OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"The trace does not fit at line {event.line}. {error}"
            ) from None
        self.live[event.block] = buffer
        if event.nbytes == 0:
            return
        overlapped = self._addresses.add(buffer.ptr, buffer.ptr + event.nbytes)
        if overlapped is not None:
            raise Error(
                f"The block of line {event.line} ({event.nbytes} bytes at {buffer.ptr:#x}) "
                f"overlaps the live block at {overlapped:#x}. This is a fault in gpuheap."
            )

    def free(self, event: Event) -> None:
        buffer = self.live.pop(event.block)
        if event.nbytes:
            self._addresses.remove(buffer.ptr)
        buffer.free()

    def free_all(self) -> None:
        while self.live:
            self.live.popitem()[1].free()
