"""Tensors sent to other processes.

CUDA's own IPC handles do not cover mapped pages, so a tensor of the heap travels as a ticket of
`gpuheap.sharing`. Its address here does not change, and PyTorch's counting and ordering of shared
storages work as always. The receiver needs gpuheap importable, not installed as its allocator.
"""

import functools
import json
import os
from typing import Any

import torch

from gpuheap import drivers, heaps, sharing

_PREFIX = b"\x7fgpuheap"  # kHeapHandle in bridge/bridge.cpp

_received: set[int] = set()


class _Handle(bytes):
    """PyTorch's handle of a storage. Unpickling it prepares the receiver to open it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (bytes(self),)


def _arrive(handle: bytes) -> _Handle:
    enable()
    return _Handle(handle)


@functools.cache
def enable() -> None:
    storage_type = torch.UntypedStorage
    share, open_shared = storage_type._share_cuda_, storage_type._new_shared_cuda

    def _share_cuda_(storage: Any) -> tuple[Any, ...]:
        if storage.data_ptr() in _received:
            raise RuntimeError(
                "Attempted to send CUDA tensor received from another process; send a clone."
            )
        device, handle, *rest = share(storage)
        if handle == _PREFIX:
            ticket = sharing.offer(heaps.heap(device, driver="cuda"), storage.data_ptr())
            handle = _Handle(_PREFIX + json.dumps(ticket).encode())
        return device, handle, *rest

    def _new_shared_cuda(device: int, handle: bytes, *rest: Any) -> Any:
        if not handle.startswith(_PREFIX):
            return open_shared(device, handle, *rest)
        return _open(device, sharing.Ticket(*json.loads(handle.removeprefix(_PREFIX))), *rest)

    storage_type._share_cuda_ = _share_cuda_
    storage_type._new_shared_cuda = staticmethod(_new_shared_cuda)


class _ReceivedMemory:
    """Lives as long as the storage that PyTorch makes of it."""

    def __init__(
        self, device: int, block: sharing.SharedBlock, nbytes: int, counter: tuple[bytes, int]
    ) -> None:
        self._opener, self._device, self._block, self._counter = os.getpid(), device, block, counter
        self.__cuda_array_interface__ = {
            "version": 2,
            "data": (block.ptr, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "strides": None,
        }
        _received.add(block.ptr)

    # Not weakref.finalize, which would also run at exit, while the tensor may still be in use.
    def __del__(self) -> None:
        if os.getpid() != self._opener:
            return
        torch.cuda.synchronize(self._device)
        _received.discard(self._block.ptr)
        self._block.close()
        torch.UntypedStorage._release_ipc_counter_cuda(*self._counter)


def _open(
    device: int,
    ticket: sharing.Ticket,
    nbytes: int,
    _offset: int,  # Always 0: a ticket names the block itself.
    counter_file: bytes,
    counter_index: int,
    event: bytes,
    event_needed: bool,
) -> Any:
    block = sharing.SharedBlock(ticket, drivers.open_device("cuda", device))
    memory = _ReceivedMemory(device, block, nbytes, (counter_file, counter_index))
    with torch.cuda.device(device):
        if event_needed:
            torch.cuda.Event.from_ipc_handle(device, event).wait()
        return torch.as_tensor(memory, device=torch.device("cuda", device)).untyped_storage()
