"""NumPy on the host driver's heap."""

import functools
import sys

from gpuheap import _core
from gpuheap._memory import heaps


@functools.cache
def attach() -> None:
    # NumPy 1 has its C interface under the second name.
    names = "numpy._core._multiarray_umath", "numpy.core._multiarray_umath"
    extension = sys.modules.get(names[0]) or sys.modules[names[1]]
    extension.get_handler_name  # noqa: B018 - NumPy before 1.22 lacks this, and the hook too.
    _core.hook_numpy(heaps.heap(driver="host"), extension._ARRAY_API)
