"""The allocations and frees of a recording, as events to replay."""

from collections.abc import Iterator

import numpy

from gpuheap.trace.events import DEFAULT_STREAM, MOST_STREAMS, Event, TraceError, check_live_blocks
from gpuheap.trace.recording import Recording, ops_of
from gpuheap.trace.schema import Op, numbers_of

_LEGACY_STREAM = 1
_COLUMNS = "block", "nbytes", "stream"


def events_of(recording: Recording) -> Iterator[Event]:
    """Yield the events of all the process's heaps as one trace. An event's `line` is its row."""
    streams = {0: DEFAULT_STREAM, _LEGACY_STREAM: DEFAULT_STREAM}
    live: dict[int, Event] = {}
    allocations = rows_before = 0
    for batch in recording.batches():
        ops = ops_of(batch)
        rows = numpy.flatnonzero(numpy.isin(ops, [Op.ALLOC, Op.LIVE, Op.FREE]))
        columns = (numbers_of(batch, name)[rows].tolist() for name in _COLUMNS)
        lines, frees = (rows + rows_before + 1).tolist(), (ops[rows] == Op.FREE).tolist()
        for line, is_free, block, nbytes, handle in zip(lines, frees, *columns, strict=True):
            if is_free != (block in live):
                fault = "frees a block that is not live" if is_free else "repeats a live block"
                raise TraceError(f"The recording is damaged: row {line} {fault}.")
            if is_free:
                yield live.pop(block)._replace(op="free", line=line)
                continue
            # A job may make a stream for each request. Those past the limit share earlier numbers.
            if handle in streams or len(streams) - 1 <= MOST_STREAMS:
                stream = streams.setdefault(handle, len(streams) - 1)
            else:
                stream = 1 + allocations % MOST_STREAMS
            live[block] = Event("alloc", allocations, nbytes, stream, line)
            allocations += 1
            check_live_blocks(len(live), line)
            yield live[block]
        rows_before += len(batch)
