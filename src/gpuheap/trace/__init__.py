"""Read allocation traces and play them through a heap."""

from gpuheap.trace.events import Event, TraceError
from gpuheap.trace.player import replay
from gpuheap.trace.reader import Trace, open_trace, read_events

__all__ = ["Event", "Trace", "TraceError", "open_trace", "read_events", "replay"]
