"""The public names that are written in Python. The package loads them when one is first used."""

from gpuheap._base.paths import get_cmake_dir, get_include
from gpuheap._base.stats import Stats
from gpuheap._launching.installation import install, verify
from gpuheap._memory.heaps import Heap, heap, pinned_stats
from gpuheap._memory.leak_check import leak_check
from gpuheap._memory.subscriptions import MemoryEvent, Subscription, subscribe
from gpuheap._memory.views import View
from gpuheap._plugins.notebook import load_ipython_extension
from gpuheap._recording.record import record

__all__ = [
    "Heap",
    "MemoryEvent",
    "Stats",
    "Subscription",
    "View",
    "get_cmake_dir",
    "get_include",
    "heap",
    "install",
    "leak_check",
    "load_ipython_extension",
    "pinned_stats",
    "record",
    "subscribe",
    "verify",
]
