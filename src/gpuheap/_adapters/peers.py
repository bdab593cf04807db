"""Letting the GPUs of one process use each other's pages.

Libraries enable peer access without telling gpuheap, with a call that does not cover mapped pages.
Nothing announces a launch or a copy either, so access is granted in advance. Granting it creates no
CUDA context.
"""

import functools
import itertools

from gpuheap import _adapters, _core
from gpuheap._base import drivers
from gpuheap.errors import Error

_MOST_PEERS = 8  # CUDA's limit for a device, unless there is an NVSwitch.


@functools.cache
def obstacle() -> str | None:
    """Say why not all GPUs can use each other's pages, if so. CUDA must be initialised."""
    count = _core.started_gpu_count()
    if count - 1 > _MOST_PEERS:
        return f"CUDA may refuse to open a GPU to all of {count - 1} others."
    for reader, owner in itertools.permutations(range(count), 2):
        if not _core.can_access_peer(reader, owner):
            return (
                f"Device {reader} cannot reach device {owner}, so CuPy, Numba and cuda.core could "
                "not copy mapped pages between the two."
            )
    return None


def open_all_devices() -> None:
    for device in range(_core.started_gpu_count()):
        open_device(device)


@functools.cache
def open_device(owner: int) -> None:
    """Let the devices that can reach `owner` use what is mapped there, now and later."""
    others = (reader for reader in range(_core.started_gpu_count()) if reader != owner)
    readers = [reader for reader in others if _core.can_access_peer(reader, owner)]
    if len(readers) > _MOST_PEERS:
        readers = [reader for reader in _core.gpus_in_use() if reader in readers]
    for reader in readers:
        try:
            drivers.open_device("cuda", owner).allow_peer(reader)
        except Error as error:
            _adapters.warn(
                f"Kernels on device {reader} cannot use the heap of device {owner}. {error}"
            )
