"""What adapters ask the NVIDIA driver about memory and contexts that are not the heap's.

Nothing here initialises CUDA: until the program has, there are no devices.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

from gpuheap._base import drivers
from gpuheap.errors import Error

_POOL_RESERVED_NOW = 5
_POOL_USED_NOW = 7


def device_count() -> int:
    count = ctypes.c_int()
    if not drivers.cuda_library_loads() or _library().cuDeviceGetCount(ctypes.byref(count)) != 0:
        return 0
    return count.value


def devices_in_use() -> list[int]:
    """Return the devices on which some library of this process has made a context."""
    return [device for device in range(device_count()) if _has_context(device)]


def can_reach(reader: int, owner: int) -> bool:
    possible = ctypes.c_int()
    _call("cuDeviceCanAccessPeer", ctypes.byref(possible), reader, owner)
    return bool(possible.value)


def trim_default_pool(device: int) -> None:
    """Give back what `cudaMallocAsync` has cached. If that is anything, wait for the device."""
    pool = ctypes.c_void_p()
    with _context_of(device):
        if _library().cuDeviceGetDefaultMemPool(ctypes.byref(pool), device) != 0:
            return  # The device has no pools.
        if _pool_bytes(pool, _POOL_RESERVED_NOW) > _pool_bytes(pool, _POOL_USED_NOW):
            # The pool keeps whatever the host has not yet seen a stream finish with.
            _call("cuCtxSynchronize")
            _call("cuMemPoolTrimTo", pool, ctypes.c_size_t(0))


def _has_context(device: int) -> bool:
    flags, active = ctypes.c_uint(), ctypes.c_int()
    _call("cuDevicePrimaryCtxGetState", device, ctypes.byref(flags), ctypes.byref(active))
    return bool(active.value)


def _pool_bytes(pool: ctypes.c_void_p, attribute: int) -> int:
    nbytes = ctypes.c_uint64()
    _call("cuMemPoolGetAttribute", pool, attribute, ctypes.byref(nbytes))
    return nbytes.value


@contextlib.contextmanager
def _context_of(device: int) -> Iterator[None]:
    context = ctypes.c_void_p()
    with contextlib.ExitStack() as undo:
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        undo.callback(_call, "cuDevicePrimaryCtxRelease_v2", device)
        _call("cuCtxPushCurrent_v2", context)
        undo.callback(_call, "cuCtxPopCurrent_v2", ctypes.byref(context))
        yield


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise Error(f"{name} failed with CUDA error {status}.")


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
