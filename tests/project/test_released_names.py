"""Every Python name that the manual of release 0.1.0 shows still exists. Never remove one here."""

import pkgutil
import runpy
import sys
from unittest.mock import MagicMock

import pytest

RELEASED = {
    "gpuheap": """
        Buffer Error Event FallbackWarning Heap InvalidArgumentError LeakError MemoryEvent
        OutOfMemoryError PinnedBuffer Stats Stream Subscription View alloc_pinned free get_cmake_dir
        get_include heap install leak_check load_ipython_extension malloc memcpy_to_device_async
        memcpy_to_host memset pinned_stats record step subscribe trim_pinned verify
    """,
    "gpuheap:Heap": """
        alloc alloc_pitched arena close closed device driver limit on_pressure reset_peaks stats
        stitching stream trim validate
    """,
    "gpuheap:Stats": """
        allocations held_bytes libraries live_blocks live_bytes mapping_calls peak_held_bytes
        peak_live_bytes stitched_allocations
    """,
    "gpuheap:Buffer": """
        copy_from device download fill free freed height name nbytes pitch ptr upload used_on view
        width_bytes
    """,
    "gpuheap:PinnedBuffer": "free freed keep_for nbytes ptr",
    "gpuheap:View": "device dtype nbytes ptr shape strides",
    "gpuheap:Stream": "__cuda_stream__ call device handle record synchronize wait",
    "gpuheap:Event": "done handle synchronize",
    "gpuheap:MemoryEvent": "device direction kind library nbytes other_end ptr stream",
    "gpuheap:Subscription": "close",
    "gpuheap.trace": "read_events replay",
    "gpuheap.arenas:Arena": """
        blocks buffer check close closed device free grow handle malloc reset stats trim validate
    """,
    "gpuheap.arenas:ArenaStats": """
        double_frees failed_mallocs held_bytes invalid_frees live_blocks live_bytes
    """,
    # `verify` returns these. Their module is private, and may move.
    "gpuheap._analysis.findings:Finding": """
        allocated_at as_json kernel kind message nbytes severity
    """,
}


@pytest.mark.parametrize("owner", RELEASED)
def test_released_names_still_exist(owner):
    found = pkgutil.resolve_name(owner)
    assert [name for name in RELEASED[owner].split() if not hasattr(found, name)] == []


def test_released_names_for_numba_still_exist(monkeypatch):
    """Stand-ins for Numba's modules let this run where Numba is not installed."""
    for part in "", ".core.ir_utils", ".extending", ".np.arrayobj", ".typing.npydecl":
        monkeypatch.setitem(sys.modules, f"numba.cuda{part}", MagicMock())
    monkeypatch.setitem(sys.modules, "numba", MagicMock())
    assert {"array_at", "free", "malloc"} <= runpy.run_module("gpuheap.arenas.numba").keys()
