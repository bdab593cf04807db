"""Finds the handles of other libraries' streams and events, without importing a library."""

import ctypes
from typing import Any

# The attributes that hold a handle, in this order: torch.cuda's, those of PyTorch's other
# accelerators, CuPy's, and Numba's and cuda.core's.
_STREAM_HANDLES = "cuda_stream", "native_handle", "ptr", "handle"
_EVENT_HANDLES = "cuda_event", "event_id", "ptr", "handle"


def identify(thing: object) -> tuple[bool, object]:
    """Return whether `thing` is an event, and its handle. Any other object comes back as it is."""
    # Buffers and arrays have a `ptr` too, so the class must say what it is.
    classes = " ".join(cls.__name__ for cls in type(thing).__mro__).lower()
    is_event = "event" in classes or hasattr(thing, "cuda_event")
    if is_event or "stream" in classes or hasattr(thing, "cuda_stream"):
        for name in _EVENT_HANDLES if is_event else _STREAM_HANDLES:
            if hasattr(thing, name):
                return is_event, _as_integer(getattr(thing, name))
    return False, thing


def _as_integer(handle: Any) -> object:
    if isinstance(handle, ctypes.c_void_p):
        return handle.value or 0
    return int(handle) if hasattr(handle, "__int__") else handle
