"""Whether the libraries can be given mapped pages, or need plain segments.

A heap cannot change its kind, and asking about the GPUs initialises CUDA. So the choice is made
just before the first heap of a GPU, when the program is starting CUDA anyway.
"""

import functools

from gpuheap import _adapters, _core
from gpuheap._adapters import nccl, peers
from gpuheap._base import drivers, settings
from gpuheap._memory import heaps
from gpuheap.errors import Error

# PyTorch tells its bridge of peer access and of copies, so it does not set this. A job of PyTorch
# alone is therefore spared the slower mapping of pages that all GPUs can use.
_peers_expected = False
_warn_once = functools.cache(_adapters.warn)


def expect_peers() -> None:
    """Prepare for a library that may use any GPU's memory from any other, without notice.

    Raises if CUDA has started and it is too late to make that work.
    """
    global _peers_expected
    _peers_expected = True
    if _core.started_gpu_count() > 0:
        _provide_for_peers()


def choose() -> None:
    """Switch to plain segments if NCCL or peer access needs them. This initialises CUDA."""
    if not _mapping_pages() or drivers.cuda_problem() is not None:
        return
    for provide in _provide_for_nccl, _provide_for_peers:
        try:
            provide()
        except Error as error:
            _warn_once(str(error))


def _provide_for_nccl() -> None:
    if variable := nccl.registration_asked_for():
        _take_plain_segments(
            f"{variable} lets NCCL register tensors, which it cannot safely do with mapped pages."
        )


def _provide_for_peers() -> None:
    if not (_peers_expected and _mapping_pages()):
        return
    try:
        if obstacle := peers.obstacle():
            _take_plain_segments(obstacle)
    finally:
        if _mapping_pages():
            peers.open_all_devices()


def _mapping_pages() -> bool:
    return settings.current().stitch and not settings.observing()


def _take_plain_segments(reason: str) -> None:
    plain = settings.current()._replace(stitch=False)
    try:
        heaps.configure_shared_heaps(plain)
    except Error:
        raise Error(
            f"{reason} The heap is already made of them. Use --no-stitch, or install(stitch=False)."
        ) from None
    settings.choose(plain)
    _adapters.warn(f"gpuheap uses plain segments, as with --no-stitch. {reason}")


heaps.before_gpu_heap.append(choose)
