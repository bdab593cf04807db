"""Callbacks for allocations, frees, copies and fills."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

from gpuheap import _core
from gpuheap.errors import InvalidArgumentError


class MemoryEvent(NamedTuple):
    """One call on a heap. Later releases may add kinds, and fields at the end."""

    kind: str  # "alloc", "free", "copy", "fill", "alloc_pinned" or "free_pinned".
    ptr: int  # For a copy, this is the end on the device, or the destination if both ends are.
    nbytes: int
    device: int | None  # None for pinned memory.
    stream: int
    library: str | None  # Who asked for a block on a device.
    direction: str | None  # For a copy: "to_device", "to_host" or "on_device".
    other_end: int | None  # For a copy, the address that `ptr` is not.


class Subscription:
    """Lasts until it is closed, also if it is dropped. As a context manager it closes itself."""

    def __init__(self, callback: Callable[[MemoryEvent], object]) -> None:
        if not callable(callback):
            raise InvalidArgumentError(f"{callback!r} is not callable.")
        self._callback = callback
        self._closed = False
        self._id = _core.subscribe(self._deliver)

    def close(self) -> None:
        """End the calls. One that another thread has begun may still be running."""
        self._closed = True
        _core.unsubscribe(self._id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _deliver(self, *fields: Any) -> None:
        # The subscription may have been closed while this thread waited for the GIL.
        if not self._closed:
            self._callback(MemoryEvent(*fields))


def subscribe(callback: Callable[[MemoryEvent], object]) -> Subscription:
    """Call `callback(event)` for the calls on every heap, in the thread that makes each.

    The callback may make any call itself, and those raise no events. An exception that it raises
    goes to `sys.unraisablehook`, and changes nothing else. `KeyboardInterrupt`, `SystemExit` and
    what a signal's handler raises reach the program just after the call.
    """
    return Subscription(callback)
