"""Frames of stacks, and which of them are the user's own."""

import functools
import linecache
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# On autograd's own threads, this frame follows the caller of `backward()`.
AUTOGRAD_FILE = "<autograd>"
# A thread that runs no Python has this one frame, which carries the thread's name.
THREAD_FILE = "<native thread>"
# This begins the function of a native frame as it is stored, with a module and an offset.
NATIVE = "<native>"

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/([^/.]+)")
_STANDARD = re.compile(r"<frozen |.*/lib(?:64)?/python3\.\d+t?/")
_TEST = re.compile(r"/tests/(?:[^/]+/)*test_[^/]*\.py$")
_LONGEST_SOURCE = 400
_OURS = f"{Path(__file__).parents[1]}/"


class Frame(NamedTuple):
    file: str
    line: int  # 0 in native code that was built without -g. The file is then the module.
    function: str  # It includes the class, as in "Block.forward".
    library: str | None = None

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.line else f"{self.function} in {self.file}"

    def source(self) -> str:
        # A program may come from a pipe or a device, and reading that would take the job's input.
        file = self.file
        try:
            if not self.line or file.startswith(("/dev/", "/proc/")) or Path(file).is_fifo():
                return ""
            return linecache.getline(file, self.line).strip()[:_LONGEST_SOURCE]
        except (OSError, ValueError):  # `compile` takes any text for the name of a file.
            return ""


@functools.cache
def library_of(file: str) -> str | None:
    """Return the package that a file belongs to, "python", or None for the user's own code."""
    if file.startswith(_OURS):
        return "gpuheap"
    if file == AUTOGRAD_FILE or "/torchinductor_" in file or file.startswith("<eval_with_key>"):
        return "torch"
    if installed := _INSTALLED.match(file):
        # Whoever runs an installed package's tests has no other code to be shown.
        return None if _TEST.search(file, installed.end()) else installed[1]
    return "python" if file == THREAD_FILE or _STANDARD.match(file) else None


def read_stack(fields: Iterator[str]) -> list[Frame]:
    """Read what `stack_fields` in cpp/record/saved_fields.hpp wrote, outermost first."""
    stack = []
    while next(fields) == "frame":
        stack.append(Frame(next(fields), int(next(fields)), next(fields)))
    return stack[::-1]
