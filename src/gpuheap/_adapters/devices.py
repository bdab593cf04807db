"""The GPUs as every adapter sees them."""

import contextlib
import functools

from gpuheap import _core
from gpuheap._base import drivers, settings
from gpuheap._memory import heaps, pressure
from gpuheap.errors import Error


def expect_gpu() -> bool:
    """Whether a library could allocate on a GPU here. Raises if the heap could not serve it."""
    if not drivers.cuda_library_loads():
        return False
    if settings.current().driver == "host":
        raise Error("GPU arrays cannot live on the host driver. Use the cuda driver.")
    return True


@functools.cache
def open_heap(device: int) -> heaps.Heap:
    """Return a device's shared heap, for a library that is about to allocate there."""
    return heaps.heap(device, driver="cuda")


@functools.cache
def trim_default_pools_under_pressure() -> None:
    """Call this for a library that draws on the driver's own stream-ordered pools."""
    pressure.trimmers.append(_trim_default_pools)


def _trim_default_pools() -> None:
    for device in _core.gpus_in_use():
        # If trimming fails, the request fails as it would have, and that error matters more.
        with contextlib.suppress(Error):
            # Trimming waits for the device, which would invalidate a capture.
            if not drivers.open_device("cuda", device).may_be_capturing():
                _core.trim_default_pool(device)
