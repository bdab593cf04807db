"""Frames of Python stacks, and which of them are the user's own."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# On autograd's own threads, this frame follows the caller of `backward()`.
AUTOGRAD_FILE = "<autograd>"
# A thread that runs no Python has this one frame, which carries the thread's name.
THREAD_FILE = "<native thread>"

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/([^/.]+)")
_STANDARD = re.compile(r"<frozen |.*/lib(?:64)?/python3\.\d+t?/")
_TEST = re.compile(r"/tests/(?:[^/]+/)*test_[^/]*\.py$")
_OURS = f"{Path(__file__).parents[1]}/"


class Frame(NamedTuple):
    file: str
    line: int
    function: str  # It includes the class, as in "Block.forward".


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


def innermost_own(stack: Sequence[Frame]) -> Frame | None:
    """Return the innermost frame of the user's code. `stack` has its outermost frame first."""
    return next((frame for frame in reversed(stack) if library_of(frame.file) is None), None)
