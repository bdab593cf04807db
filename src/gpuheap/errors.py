"""What gpuheap raises and warns with."""


class Error(Exception):
    """The base of every error that gpuheap raises."""


class OutOfMemoryError(Error, MemoryError):
    """A request fits neither the device nor the limit, even after memory was reclaimed."""


class InvalidArgumentError(Error, ValueError):
    """A wrong pointer, size, range, alignment or stream, or the use of a freed buffer."""


class LeakError(Error, AssertionError):
    """Guarded code has left blocks live. The message names their lines."""


class FallbackWarning(RuntimeWarning):
    """Part of the program runs without the heap. The message says why and what to do."""
