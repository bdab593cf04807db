"""cuda.core on the heap: the memory resource that each `Device` starts with."""

import contextlib
import functools
import inspect
from typing import Any

from cuda.core import Buffer, Device, DeviceMemoryResource, MemoryResource
from cuda.core._utils import cuda_utils

from gpuheap import _core
from gpuheap._adapters import devices, paging
from gpuheap._base.sizes import parse_size
from gpuheap.errors import OutOfMemoryError

# Earlier releases of cuda.core free a dropped buffer on the default stream, whichever stream it was
# allocated on.
_BUFFERS_KEEP_A_STREAM = "stream" in inspect.signature(Buffer.from_handle).parameters

_INVALIDATED_CAPTURE = 2**64 - 1

_resources: dict[int, "HeapResource"] = {}

# Later releases of cuda.core have a type of their own for this error.
_ShortageOfCudaCore: Any = getattr(cuda_utils, "CUDAOutOfMemoryError", cuda_utils.CUDAError)


class HeapOutOfMemoryError(OutOfMemoryError, _ShortageOfCudaCore):  # type: ignore[misc]
    """A program that catches cuda.core's error catches this one too."""


class HeapResource(MemoryResource):  # type: ignore[misc]
    is_device_accessible = True
    is_host_accessible = False
    is_managed = False

    def __init__(self, device: int) -> None:
        self._device = device
        self._heap = devices.open_heap(device)
        self._blocks = _core.LibraryHeap(self._heap, "cuda.core")
        self._driver = _core.open_driver("cuda", device)
        self._heap.on_pressure(self._give_way)

    def _give_way(self, _nbytes: int) -> None:
        """CUDA's own pool gives its free memory to whoever runs short, even if a graph names it."""
        if self._driver.has_graphs():
            self._blocks.empty_cache()

    @property
    def device_id(self) -> int:
        return self._device

    def allocate(self, size: int, stream: Any = None) -> Any:
        handle = _handle_of(stream)
        if self._driver.capture_id(handle) == _INVALIDATED_CAPTURE:
            # CUDA's own pool refuses such a stream, with the error that programs catch.
            return DeviceMemoryResource(self._device).allocate(size, stream=stream)
        if self._blocks.frees_pile_up() and self._heap.limit is None:
            # The heap cannot see the events by which CUDA's pool reuses another stream's frees.
            with contextlib.suppress(cuda_utils.CUDAError, RuntimeError):
                return DeviceMemoryResource(self._device).allocate(size, stream=stream)
        try:
            ptr = self._blocks.allocate(parse_size(size), handle)
        except OutOfMemoryError as error:
            raise HeapOutOfMemoryError(f"CUDA_ERROR_OUT_OF_MEMORY: {error}") from None
        if _BUFFERS_KEEP_A_STREAM:
            return Buffer.from_handle(ptr, size, mr=self, stream=stream)
        return Buffer.from_handle(ptr, size, mr=self)

    def deallocate(self, ptr: Any, size: int, stream: Any = None) -> None:
        if len(_resources) > 1 and stream is not None:
            stream = getattr(stream, "stream", stream)  # A graph builder stands for its stream.
            if stream.device.device_id != self._device:
                stream.sync()
                stream = None
        self._blocks.free(int(ptr or 0), None if stream is None else _handle_of(stream))

    def __repr__(self) -> str:
        return f"<gpuheap's memory resource for device {self._device}>"


@functools.cache
def attach() -> None:
    if not devices.expect_gpu():
        return
    paging.expect_peers()
    original = Device.memory_resource
    Device._memory_resource  # noqa: B018 - Fail now, not in the program, if it has been renamed.

    def memory_resource(device: Any) -> Any:
        if device._memory_resource is None:
            number = device.device_id
            ours = _resources.get(number) or _resources.setdefault(number, HeapResource(number))
            device._memory_resource = ours
        return device._memory_resource

    Device.memory_resource = property(memory_resource, original.fset, doc=original.__doc__)
    devices.trim_default_pools_under_pressure()


def _handle_of(stream: Any) -> int:
    return int((Device().default_stream if stream is None else stream).__cuda_stream__()[1])
