"""Arrays shown to other processes.

CUDA's own IPC handles do not cover mapped pages, so the 64 bytes of the handle carry a ticket of
`gpuheap._memory.sharing` instead. They can then travel in every way that Numba's do.
"""

import functools
import weakref
from typing import Any

from cuda.bindings.driver import CUdeviceptr, CUipcMemHandle
from numba.cuda.cudadrv import driver

from gpuheap._adapters import peers
from gpuheap._base import drivers
from gpuheap._memory import sharing
from gpuheap._memory.heaps import Heap
from gpuheap_receiver import HANDLE_PREFIX, prepare_numba_in_children

# This entry is added to the identity of the source device. A Numba without gpuheap then finds no
# such device, and quotes the identity in its error, so the user sees the advice.
_ADVICE = {"advice": "This array is on gpuheap. Call gpuheap.install() before opening it."}


def offer(heap: Heap, memory: Any, block: int, offset: int, source: dict[str, int]) -> Any:
    handle = CUipcMemHandle()
    handle.reserved = HANDLE_PREFIX + sharing.offer(heap, block, offset).pack()
    return driver.IpcHandle(memory, handle, memory.size, source | _ADVICE)


@functools.cache
def enable() -> None:
    require_source = driver.IpcHandle._sentry_source_info

    # Numba calls this before each use of the identity.
    def _sentry_source_info(handle: Any) -> None:
        require_source(handle)
        identity = handle.source_info.items()
        handle.source_info = {key: value for key, value in identity if key not in _ADVICE}

    driver.IpcHandle._sentry_source_info = _sentry_source_info
    driver._CudaIpcImpl = _Opener
    prepare_numba_in_children()


class _Opener(driver._CudaIpcImpl):  # type: ignore[misc]
    _block: sharing.SharedBlock | None = None

    def open(self, context: Any) -> Any:
        handle = bytes(self.handle.reserved)
        if not handle.startswith(HANDLE_PREFIX) or self.base is not None:
            return super().open(context)
        ticket = sharing.Ticket.unpack(handle.removeprefix(HANDLE_PREFIX))
        device = int(context.device.id)
        peers.open_device(device)
        self._block = sharing.SharedBlock(ticket, drivers.open_device("cuda", device))
        self._context = context
        self._opened_mem = driver.MemoryPointer(
            weakref.proxy(context), CUdeviceptr(self._block.ptr), self.offset + self.size
        )
        return self._opened_mem.own().view(self.offset)

    def close(self) -> None:
        if self._block is None:
            super().close()
            return
        self._context.synchronize()
        self._block.close()
        self._block = self._opened_mem = None
