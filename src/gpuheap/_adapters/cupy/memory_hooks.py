"""Telling a `cupy.cuda.MemoryHook` what CuPy's own pool would. Profilers are built on them."""

import sys
from collections.abc import Callable
from typing import Any

from cupy.cuda import memory, memory_hook, runtime

_UNIT = 512


def when_first_used(action: Callable[[], None]) -> None:
    """Call `action` when a hook is first used.

    Most programs use no hook, and looking for one would make each allocation a tenth slower.
    """
    enter = memory_hook.MemoryHook.__enter__

    def __enter__(hook: Any) -> Any:
        action()
        return enter(hook)

    memory_hook.MemoryHook.__enter__ = __enter__
    if memory_hook._has_memory_hooks():
        action()


def malloc(allocate: Callable[[int], Any], size: int) -> Any:
    if not memory_hook.get_memory_hooks():
        return allocate(size)
    request = {"device_id": runtime.getDevice(), "size": size, "mem_size": size + -size % _UNIT}
    result = {"mem_ptr": 0, "pmem_id": 0}
    _tell("malloc_preprocess", **request)
    try:
        hooked = _HookedMemory(allocate(size).mem)
        result = {"mem_ptr": hooked.ptr, "pmem_id": id(hooked)}
    finally:
        _tell("malloc_postprocess", **request, **result)
    return memory.MemoryPointer(hooked, 0)


def _tell(event: str, **details: int) -> None:
    for hook in list(memory_hook.get_memory_hooks().values()):
        getattr(hook, event)(**details)


class _HookedMemory(memory.BaseMemory):  # type: ignore[misc]
    def __init__(self, block: Any) -> None:
        self.ptr, self.size, self.device_id = block.ptr, block.size, block.device_id
        self._block = block

    def free(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if exiting() or not self.ptr:
            return
        block = {"device_id": self.device_id, "mem_size": self.size, "mem_ptr": self.ptr}
        _tell("free_preprocess", **block, pmem_id=id(self))
        self.ptr, self._block = 0, None
        _tell("free_postprocess", **block, pmem_id=id(self))

    __del__ = free
