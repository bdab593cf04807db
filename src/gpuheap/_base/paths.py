"""Where a compiler finds gpuheap."""

# pathlib is slow to import, and nothing else that `gpuheap._api` loads needs it.
# ruff: noqa: PTH118, PTH120

import os

from gpuheap import _core


def get_include() -> str:
    """Return the folder that holds the headers, such as gpuheap/gpuheap.h."""
    return os.path.join(os.path.dirname(os.path.dirname(__file__)), "include")


def get_cmake_dir() -> str:
    """Return the value of `gpuheap_DIR` for CMake. libgpuheap.so is in the folder above."""
    return os.path.join(os.path.dirname(_core.__file__), "cmake")
