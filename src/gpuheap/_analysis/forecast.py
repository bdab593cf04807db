"""What gpuheap would have held for a job that kept its libraries' own allocators."""

import numpy

from gpuheap import Buffer, Heap
from gpuheap._analysis.history import History, Integers
from gpuheap._analysis.timeline import changes_by_heap, heap_peaks
from gpuheap._base import drivers

_CHANGES_AT_ONCE = 1 << 16
# The host driver starts a thread for each stream, so further streams share these.
_MOST_STREAMS = 64
_ALIGNMENT = 512  # PyTorch and CuPy both round to this.


def would_hold(history: History) -> int:
    """Replay each device on the host driver. Raises Error if one does not fit there."""
    largest = max((heap.peak_live_bytes for heap in heap_peaks(history)), default=0)
    with drivers.host_device_of_at_least(2 * largest):
        return sum(_peak_held(history, own) for own in changes_by_heap(history).values())


def _peak_held(history: History, positions: Integers) -> int:
    blocks, changes = history.blocks, history.changes
    with Heap(driver="host", stitch=True) as heap:
        handles = numpy.unique(blocks.stream)
        streams = [heap.stream() for _ in handles[:_MOST_STREAMS]]
        live: dict[int, Buffer] = {}
        for start in range(0, len(positions), _CHANGES_AT_ONCE):
            changed = changes.block[positions[start : start + _CHANGES_AT_ONCE]]
            stream_numbers = numpy.searchsorted(handles, blocks.stream[changed]) % _MOST_STREAMS
            columns = changed.tolist(), blocks.nbytes[changed].tolist(), stream_numbers.tolist()
            for block, nbytes, number in zip(*columns, strict=True):
                if block in live:
                    live.pop(block).free()
                else:
                    live[block] = heap.alloc(nbytes, stream=streams[number], align=_ALIGNMENT)
        return heap.stats().peak_held_bytes
