"""Which frame of a stack is named for what the stack did."""

import re
from collections.abc import Iterable

from gpuheap._base.frames import NATIVE, Frame, library_of
from gpuheap._base.native_frames import frames_at
from gpuheap._base.symbols import INLINED

_STUB = re.compile(r"__device_stub__ZN?(\w+)")
_NAME = re.compile(r"(\w+)(?:[<(]|$)")


def described(stored: Iterable[Frame]) -> list[Frame]:
    """Give each frame its library, and a native one its line. The outermost comes first."""
    stack: list[Frame] = []
    for frame in stored:
        if frame.function.startswith(NATIVE):
            stack += frames_at(frame, stack[-1] if stack else None)
        else:
            stack.append(frame._replace(library=library_of(frame.file)))
    return stack


def innermost_own(stored: Iterable[Frame]) -> Frame | None:
    """Return the innermost frame of the user's code."""
    kernel = None
    for frame in reversed(described(stored)):
        # A launch goes through a function with the kernel's name and line, and then through a stub.
        # The optimiser may leave no frame of that function, so it is known only by its name.
        if stub := _STUB.search(frame.function):
            kernel = _last_name_in(stub[1])
        elif frame.library != "cudart":
            if frame.library is None and not (kernel and _may_be_named(frame.function, kernel)):
                return frame
            kernel = None
    return None


def _may_be_named(function: str, name: str) -> bool:
    found = _NAME.search(function)
    return found[1] == name if found else function == INLINED


def _last_name_in(symbol: str) -> str:
    """A symbol begins with its namespaces and its own name, each after its length."""
    name = ""
    while length := re.match(r"L?(\d+)", symbol):
        end = length.end() + int(length[1])
        name, symbol = symbol[length.end() : end], symbol[end:]
    return name
