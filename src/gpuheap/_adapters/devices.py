"""The GPUs as every adapter sees them."""

import contextlib
import functools

from gpuheap import _core
from gpuheap._base import drivers, settings
from gpuheap._memory import heaps, pressure
from gpuheap.errors import Error


def expect_gpu() -> bool:
    """Whether a GPU library can come to allocate. Raises if the heap could not serve it then."""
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
    """For libraries that draw on the driver's own stream-ordered pools."""
    pressure.trimmers.append(_trim_default_pools)


def _trim_default_pools() -> None:
    for device in _core.gpus_in_use():
        # If it fails, the request fails as it would have, with the error that matters.
        with contextlib.suppress(Error):
            # It waits for the device, which would invalidate a capture.
            if not drivers.open_device("cuda", device).may_be_capturing():
                _core.trim_default_pool(device)
