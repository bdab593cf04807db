"""Counting and recording the blocks of CuPy's own pool."""

import threading
from typing import Any

import cupy

from gpuheap import _core
from gpuheap._adapters import devices


class Observer:
    def __init__(self, pool: cupy.cuda.MemoryPool) -> None:
        self._pool = pool
        self._accounts: dict[int, _Account] = {}

    def malloc(self, size: int) -> Any:
        device = cupy.cuda.runtime.getDevice()
        account = self._accounts.get(device) or self._accounts.setdefault(device, _Account(device))
        try:
            pointer = self._pool.malloc(size)
        except cupy.cuda.memory.OutOfMemoryError as error:
            account.change(0, held=self._pool.total_bytes())
            error.add_note(account.heap.explain_shortage(size, "CuPy's own pool is full."))
            raise
        if size == 0:
            return pointer
        account.change(size, held=self._pool.total_bytes())
        account.heap.observe_block(pointer.ptr, size, cupy.cuda.get_current_stream().ptr)
        block = _Block(pointer, size, account)
        memory = cupy.cuda.UnownedMemory(pointer.ptr, pointer.mem.size, block, device)
        return cupy.cuda.MemoryPointer(memory, 0)


class _Account:
    def __init__(self, device: int) -> None:
        self.heap = _core.LibraryHeap(devices.open_heap(device), "cupy")
        self._lock = threading.RLock()  # The collector may free a block in the middle of a change.
        self._live = self._blocks = self._held = self._allocations = 0

    def change(self, nbytes: int, held: int | None = None) -> None:
        with self._lock:
            self._live += nbytes
            self._blocks += (nbytes > 0) - (nbytes < 0)
            self._allocations += nbytes > 0
            self._held = self._held if held is None else held
            self.heap.observe_use(self._live, self._blocks, self._held, self._allocations)


class _Block:
    """Gives the pool's block back only after its free is recorded."""

    def __init__(self, pointer: Any, size: int, account: _Account) -> None:
        self._pointer, self._size, self._account = pointer, size, account

    def __del__(self) -> None:
        self._account.heap.observe_block(self._pointer.ptr, 0, 0)
        self._account.change(-self._size)
