"""JAX has no hook for an allocator, so it is made to ask CUDA, and the shim, for each array."""

import functools
import os
import sys

from gpuheap import _adapters
from gpuheap._adapters import devices
from gpuheap._base import drivers

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_FRACTIONS = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"


@functools.cache
def attach() -> None:
    if not drivers.cuda_library_loads():
        return
    devices.trim_default_pools_under_pressure()
    if _PREALLOCATE not in os.environ and _has_started():
        _adapters.warn_installed_after("JAX had started, and JAX keeps most of the GPU for itself.")
        return
    # JAX reads these when it first uses a device, which is after its import.
    on_demand = os.environ.setdefault(_PREALLOCATE, "false") in ("false", "False", "0")
    # JAX's default allocator never gives memory back, but it alone enforces a fraction.
    if on_demand and not any(map(os.environ.get, _FRACTIONS)):
        os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async")


def _has_started() -> bool:
    backends = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", ())
    return "cuda" in backends
