"""Export to the pickle that PyTorch's memory viewer opens."""

import functools
import pickle
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy

from gpuheap._analysis.history import History, Integers
from gpuheap._analysis.process import Refusal

MOST_CHANGES = 200_000  # The viewer keeps an object for each, in a browser.
_MOST_DEVICES = 1024
_LARGEST_SMALL_SEGMENT = 2 << 20
_VIEWERS_PROTOCOL = 4

Entry = dict[str, Any]


def write(history: History, refusals: list[Refusal], around: int, file: BinaryIO) -> int:
    """Export the changes nearest to a position, and return how many those are."""
    stop = min(max(around + MOST_CHANGES // 2, MOST_CHANGES), history.last_position)
    start = max(stop - MOST_CHANGES, 0)
    exporter, blocks = _Exporter(history), history.blocks
    seen = numpy.flatnonzero((blocks.born <= stop) & (blocks.died > start) & (blocks.nbytes > 0))
    devices = numpy.array([exporter.device(block) for block in seen.tolist()], numpy.int32)
    traces: list[list[Entry]] = [[] for _ in range(devices.max(initial=0) + 1)]
    for device, entry in exporter.entries(start, stop, refusals):
        traces[min(device, len(traces) - 1)].append(entry)
    segments = [
        segment | {"device": device}
        for device in range(len(traces))
        for segment in exporter.segments(seen[devices == device], stop)
    ]
    pickle.dump({"segments": segments, "device_traces": traces}, file, _VIEWERS_PROTOCOL)
    return stop - start


class _Exporter:
    def __init__(self, history: History) -> None:
        self._history, self._blocks = history, history.blocks
        # A pickle holds an object once, however many entries share it.
        self._frames = functools.cache(self._frames_of)
        self._frame = functools.cache(self._frame_of)

    def device(self, block: int) -> int:
        heap = self._history.heaps.get(int(self._blocks.heap[block]))
        return heap.device % _MOST_DEVICES if heap else 0

    def entries(
        self, start: int, stop: int, refusals: list[Refusal]
    ) -> Iterator[tuple[int, Entry]]:
        changes, blocks = self._history.changes, self._blocks
        refused = {refusal.position: refusal for refusal in refusals}
        device = 0
        for position in range(start, stop + 1):
            block, sign = int(changes.block[position]), changes.sign[position]
            if position > start and sign and blocks.nbytes[block]:
                device = self.device(block)
                stack = blocks.stack[block] if sign > 0 else blocks.free_stack[block]
                entry = {
                    "addr": int(blocks.ptr[block]),
                    "size": int(blocks.nbytes[block]),
                    "stream": int(blocks.stream[block]),
                    "time_us": self._microseconds(int(changes.time_ns[position])),
                    # The viewer knows a block that is older than the first entry only by its free,
                    # so that entry gets the stack of the allocation.
                    "frames": self._frames(
                        int(stack if blocks.born[block] > start else blocks.stack[block])
                    ),
                }
                for action in ["alloc"] if sign > 0 else ["free_requested", "free_completed"]:
                    yield device, {"action": action} | entry
            if refusal := refused.get(position):
                entry = {"action": "oom", "size": refusal.nbytes, "stream": 0, "device_free": 0}
                yield device, entry | {"time_us": self._microseconds(refusal.time_ns), "frames": []}

    def segments(self, seen: Integers, position: int) -> Iterator[Entry]:
        """A recording has no segments, so each stretch of used addresses stands for one."""
        if not len(seen):
            return
        seen = seen[numpy.argsort(self._blocks.ptr[seen])]
        begins = self._blocks.ptr[seen].astype(numpy.int64)
        ends = numpy.maximum.accumulate(begins + self._blocks.nbytes[seen])
        cuts = numpy.flatnonzero(begins[1:] > ends[:-1] + _LARGEST_SMALL_SEGMENT) + 1
        for part in numpy.split(numpy.arange(len(seen)), cuts):
            members = seen[part]
            begin, end = int(begins[part[0]]), int(ends[part[-1]])
            tiles = list(self._tiles(members[self._blocks.died[members] > position], begin, end))
            active = sum(tile["size"] for tile in tiles if tile["state"] != "inactive")
            yield {
                "address": begin,
                "total_size": end - begin,
                "stream": int(self._blocks.stream[members[0]]),
                "segment_type": "small" if end - begin <= _LARGEST_SMALL_SEGMENT else "large",
                "segment_pool_id": (0, 0),
                "allocated_size": active,
                "active_size": active,
                "requested_size": active,
                "blocks": tiles,
                "frames": [],
            }

    def _tiles(self, live: Integers, address: int, end: int) -> Iterator[Entry]:
        for block in live:
            ptr, nbytes = int(self._blocks.ptr[block]), int(self._blocks.nbytes[block])
            if ptr > address:
                yield _tile(address, ptr - address, "inactive", [])
            yield _tile(
                ptr, nbytes, "active_allocated", self._frames(int(self._blocks.stack[block]))
            )
            address = ptr + nbytes
        if address < end:
            yield _tile(address, end - address, "inactive", [])

    def _microseconds(self, time_ns: int) -> int:
        return int(self._history.header.started * 1e6) + time_ns // 1000

    def _frames_of(self, stack: int) -> list[Entry]:
        return [self._frame(ancestor) for ancestor in reversed(self._history.stacks.path(stack))]

    def _frame_of(self, stack: int) -> Entry:
        call = self._history.stacks.calls[stack]
        return {"filename": call.file, "line": call.line, "name": call.function}


def _tile(address: int, size: int, state: str, frames: list[Entry]) -> Entry:
    return {
        "address": address,
        "size": size,
        "requested_size": size,
        "state": state,
        "frames": frames,
    }
