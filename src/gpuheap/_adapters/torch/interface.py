"""Which virtual functions a PyTorch's allocator has, and whether the bridge knows them all."""

import re
from collections import Counter
from pathlib import Path

from gpuheap.errors import Error

OLDEST = (2, 10)
NEWEST = (2, 16)

_CLASSES = {
    "c10/core/Allocator.h": "Allocator",
    "c10/core/CachingDeviceAllocator.h": "DeviceAllocator",
    "c10/cuda/CUDACachingAllocator.h": "CUDAAllocator",
    "ATen/core/CachingHostAllocator.h": "HostAllocator",
}

# A name stands once for each declaration, so that a new overload is noticed too.
_KNOWN = """
    allocate allocateWithAddress allocation_stream_info annotateMemory attachAllocatorTraceTracker
    attachOomRejectionObserver attachOutOfMemoryObserver beginAllocateToPool cacheInfo
    checkPoolLiveAllocations copy_data createOrIncrefPool emptyCache enable enablePeerAccess
    endAllocateToPool getBaseAllocation getCheckpointState getContextForPointer getDeviceStats
    getExpandableSegmentSizes getIpcDevPtr getMemoryFraction getMemoryInfo getPoolUseCount
    getUserMetadata init initialized isCaptureContext isEnabled isHistoryEnabled is_simple_data_ptr
    markCaptureBegin markCaptureEnd memcpyAsync name popCompileContext pushCompileContext raw_alloc
    raw_alloc_with_stream raw_delete raw_deleter recordAnnotation recordHistory recordStream
    recordStream releasePool resetAccumulatedStats resetPeakStats restoreExpandableSegment
    setCheckpointPoolState setMemoryFraction setNoSplit setUseOnOOM setUserMetadata shareIpcHandle
    snapshot supportsUserMetadata

    begin_allocate_current_thread_to_pool begin_allocate_to_pool create_pool empty_cache
    end_allocate_current_thread_to_pool end_allocate_to_pool get_pool_use_count get_segments
    get_stats get_traces is_history_enabled is_host_mem_pool record_event record_external_register
    record_external_unregister record_history release_pool reset_accumulated_stats reset_peak_stats
    retain_pool
"""


def virtual_functions(include: Path, version: str) -> list[str]:
    """Return their names, or raise if the bridge would leave one to its default."""
    supported = "gpuheap knows PyTorch {}.{} to {}.{}".format(*OLDEST, *NEWEST)
    if tuple(int(part) for part in re.findall(r"\d+", version)[:2]) < OLDEST:
        raise Error(f"PyTorch {version} is too old: {supported}. Upgrade PyTorch.")
    found: Counter[str] = Counter()
    for header, name in _CLASSES.items():
        found.update(re.findall(r"\bvirtual\b[^(~]*?(\w+)\s*\(", _body(include / header, name)))
    if unknown := sorted(found - Counter(_KNOWN.split())):
        raise Error(
            f"The allocator of PyTorch {version} has functions that gpuheap does not know "
            f"({', '.join(unknown)}): {supported}. Upgrade gpuheap, or use one of those."
        )
    return sorted(found)


def _body(header: Path, name: str) -> str:
    try:
        source = re.sub(r"//[^\n]*|/\*.*?\*/", "", header.read_text("utf-8"), flags=re.DOTALL)
    except OSError as error:
        raise Error(f"PyTorch's headers cannot be read ({error}). Reinstall PyTorch.") from error
    body = re.search(rf"^(?:class|struct)\b[\w ]* {name}\b[^;{{]*\{{.*?^\}};", source, re.S | re.M)
    if body is None:
        raise Error(f"{header} does not define {name}, as known PyTorches do. Upgrade gpuheap.")
    return body.group()
