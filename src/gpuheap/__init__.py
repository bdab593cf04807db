"""One fast GPU heap under unchanged Python programs."""

from gpuheap._core import Buffer, Stream
from gpuheap.errors import Error, FallbackWarning, InvalidArgumentError, OutOfMemoryError
from gpuheap.heaps import Heap, Stats, heap
from gpuheap.installation import install

__version__ = "0.1.0"

__all__ = [
    "Buffer",
    "Error",
    "FallbackWarning",
    "Heap",
    "InvalidArgumentError",
    "OutOfMemoryError",
    "Stats",
    "Stream",
    "heap",
    "install",
]
