"""Lets a process that is not on the heap open the GPU memory that a job under gpuheap sends it.

A handle is plain bytes that name no Python code, because restricted unpicklers would refuse them.
So the receiver has to be prepared in another way. This package stands beside gpuheap so that a
process which never receives such a handle never loads gpuheap itself.
"""

import contextlib
import functools
from typing import Any

# kHeapHandle in gpuheap/_adapters/torch/bridge/bridge.cpp
HANDLE_PREFIX = b"\x7fgpuheap"


@functools.cache
def prepare_torch() -> None:
    """PyTorch calls this at the end of its import, as an entry point of `torch.backends`."""
    import torch

    open_own = torch.UntypedStorage._new_shared_cuda

    def _new_shared_cuda(*arguments: Any) -> Any:
        match arguments:
            case (_, bytes(handle), *_) if handle.startswith(HANDLE_PREFIX):
                from gpuheap._adapters.torch.sharing import open_storage

                return open_storage(*arguments)
        return open_own(*arguments)

    torch.UntypedStorage._new_shared_cuda = staticmethod(_new_shared_cuda)


def prepare_numba_in_children() -> None:
    """Numba has no entry point that runs at its import, so children inherit the preparation."""
    import multiprocessing

    # Every later `Process` copies these settings, and a spawned one unpickles them as it starts.
    multiprocessing.current_process()._config[__name__] = _Inherited()  # type: ignore[attr-defined]


class _Inherited:
    def __reduce__(self) -> tuple[Any, ...]:
        return _start_child, ()


def _start_child() -> _Inherited:
    # A child without gpuheap must still start. It is told the cause if it ever opens a handle.
    with contextlib.suppress(ImportError):
        from gpuheap._adapters.import_hook import once_imported

        once_imported("numba.cuda", _prepare_numba)
    return _Inherited()


def _prepare_numba() -> None:
    with contextlib.suppress(ImportError, AttributeError):  # As in Numba's simulator.
        from gpuheap._adapters.numba_cuda import ipc

        ipc.enable()
