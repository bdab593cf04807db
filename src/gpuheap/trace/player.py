"""Play events through a heap, checking the heap's answers."""

from collections.abc import Iterable
from typing import Any

from gpuheap._core import Buffer, Heap, Stream
from gpuheap.errors import Error, OutOfMemoryError
from gpuheap.trace.events import DEFAULT_STREAM, Event

_FEWEST_EVENTS_BETWEEN_VALIDATIONS = 1024


def replay(events: Iterable[Event], heap: Heap) -> None:
    """Play the events in order, then free the blocks that they leave live.

    Raises OutOfMemoryError if a block does not fit, and Error if live blocks overlap.
    """
    from sortedcontainers import SortedDict  # It is imported late, since only a replay needs it.

    live: dict[int, Buffer] = {}
    ends_by_start = SortedDict()
    streams: dict[int, Stream | None] = {DEFAULT_STREAM: None}
    next_validation = _FEWEST_EVENTS_BETWEEN_VALIDATIONS
    try:
        for played, event in enumerate(events):
            if event.op == "alloc":
                if event.stream not in streams:
                    streams[event.stream] = heap.stream()
                buffer = live[event.block] = _allocate(event, heap, streams[event.stream])
                if event.nbytes:
                    _claim_addresses(event, buffer.ptr, ends_by_start)
            else:
                buffer = live.pop(event.block)
                if event.nbytes:
                    del ends_by_start[buffer.ptr]
                buffer.free()
            # Stitched blocks are aliases, so only the heap can tell whether two addresses share
            # memory. Validating visits every live block, so as many events pass before the next.
            if played == next_validation:
                heap.validate()
                next_validation += max(len(live), _FEWEST_EVENTS_BETWEEN_VALIDATIONS)
        heap.validate()
    finally:
        for buffer in reversed(live.values()):
            buffer.free()


def _allocate(event: Event, heap: Heap, stream: Stream | None) -> Buffer:
    try:
        return heap.alloc(event.nbytes, stream=stream)
    except OutOfMemoryError as error:
        raise OutOfMemoryError(f"The trace does not fit at line {event.line}. {error}") from None


def _claim_addresses(event: Event, start: int, ends_by_start: Any) -> None:
    end = start + event.nbytes
    # Live blocks are disjoint, so of those that start before `end`, the last reaches furthest.
    other = next(ends_by_start.irange(maximum=end - 1, reverse=True), None)
    if other is not None and ends_by_start[other] > start:
        raise Error(
            f"The block of line {event.line} ({event.nbytes} bytes at {start:#x}) "
            f"overlaps the live block at {other:#x}. This is a fault in gpuheap."
        )
    ends_by_start[start] = end
