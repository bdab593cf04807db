"""Compiling the bridge against the installed PyTorch, once.

PyTorch's structures grow between releases, so no binary can be shipped.
"""

import contextlib
import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gpuheap import _core
from gpuheap._adapters.torch.interface import virtual_functions
from gpuheap._base import cache
from gpuheap.errors import Error

_SOURCES = Path(__file__).parent / "bridge"
BRIDGE_SOURCE = _SOURCES / "bridge.cpp"
_INCLUDE = Path(__file__).parents[2] / "include"
_CORE_LIBRARY = Path(_core.__file__).parent / "libgpuheap.so"


class PyTorch(NamedTuple):
    """An installed CUDA build of PyTorch."""

    root: Path
    version: str
    cuda_version: str


def installed_pytorch() -> PyTorch:
    import torch

    return PyTorch(Path(torch.__file__).parent, str(torch.__version__), torch.version.cuda)


def cached_bridge(torch: PyTorch) -> Path:
    """Return the compiled bridge. Of several processes that start at once, one compiles it."""
    library = cache.directory() / f"torch-bridge-{_fingerprint(torch)}.so"
    try:
        if not cache.is_trusted(library):
            with _compile_lock(library):
                if not cache.is_trusted(library):
                    _build(torch, library)
    except OSError as error:
        raise cache.unusable(library.parent, str(error)) from error
    return library


def compile_library(torch: PyTorch, source: Path, output: Path) -> None:
    """Build a shared library that links PyTorch's allocator with gpuheap's."""
    _, cudart = _cuda_runtime(torch)
    flags = compile_flags(torch)
    command = [*_compiler(), *flags, "-O2", "-fPIC", "-fvisibility=hidden", "-shared"]
    command += [str(source), "-o", str(output), str(_CORE_LIBRARY), str(cudart)]
    command += [f"-L{torch.root / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu"]
    command += ["-Wl,--no-undefined"]
    if sys.stderr is not None and sys.stderr.isatty():
        print(f"gpuheap: compiling for PyTorch {torch.version}, once...", file=sys.stderr)
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if result.returncode != 0:
        lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
        first_error = next((line for line in lines if "error" in line), lines[-1])
        raise Error(
            f"The bridge does not compile against PyTorch {torch.version} ({first_error.strip()}). "
            f"It needs a C++20 compiler, such as GCC 11 or later; set CXX to choose one. To see "
            f"every error, run: {shlex.join([*_compiler(), *flags, '-fsyntax-only'])} "
            f"{shlex.quote(str(source))}"
        )


def compile_flags(torch: PyTorch) -> list[str]:
    headers = torch.root / "include"
    features = [f"-DGPUHEAP_HAS_{name}" for name in virtual_functions(headers, torch.version)]
    cuda_headers, _ = _cuda_runtime(torch)
    return [
        *("-std=c++20", "-DNDEBUG", f"-I{_INCLUDE}", *features),
        *("-isystem", str(headers), "-isystem", str(cuda_headers)),
        *("-isystem", str(_SOURCES / "stand_ins")),
    ]


def _build(torch: PyTorch, library: Path) -> None:
    """The library appears whole or not at all, even if the machine goes down."""
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        built = Path(scratch, library.name)
        compile_library(torch, BRIDGE_SOURCE, built)
        built.chmod(built.stat().st_mode & 0o755)
        with built.open("rb") as file:
            os.fsync(file)
        built.replace(library)


@contextlib.contextmanager
def _compile_lock(library: Path) -> Iterator[None]:
    lock = os.open(library.with_suffix(".lock"), os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        # Some clusters' file systems have no locks. Then each process compiles for itself.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for candidate in [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(candidate[0]):
            return candidate
    missing = f"CXX names {chosen[0]!r}, which was not found" if chosen else "none was found"
    raise Error(
        f"The bridge is compiled once for each PyTorch, which needs a C++ compiler, and {missing}. "
        f"Install g++ or set CXX. Or run `gpuheap doctor` where there is one, with the same "
        f"PyTorch, and point {cache.VARIABLE} at that machine's cache."
    )


def _cuda_runtime(torch: PyTorch) -> tuple[Path, Path]:
    """Return the headers' folder and the library, from NVIDIA's wheels or else a toolkit."""
    major = torch.cuda_version.partition(".")[0]
    sites = [torch.root.parent, *map(Path, sys.path)]
    roots = [site / "nvidia" / wheel for site in sites for wheel in (f"cu{major}", "cuda_runtime")]
    toolkits = [os.environ.get("CUDA_HOME"), sys.prefix, "/usr/local/cuda"]
    for toolkit in map(Path, filter(None, toolkits)):
        roots += [toolkit, *toolkit.glob("targets/*")]
    for root in roots:
        for library in root.glob(f"lib*/libcudart.so.{major}"):
            if (root / "include" / "cuda_runtime.h").exists():
                return root / "include", library
    wheel = "nvidia-cuda-runtime-cu12" if major == "12" else f"'nvidia-cuda-runtime=={major}.*'"
    raise Error(
        f"The headers of the CUDA {major} runtime were not found. Run `pip install {wheel}`, or "
        f"set CUDA_HOME to a toolkit."
    )


def _fingerprint(torch: PyTorch) -> str:
    """Name a build by what it is made of, not by where that lies, so a cache can be moved."""
    digest = hashlib.sha256(f"{torch.version} {torch.cuda_version} {os.uname().machine}".encode())
    ours = sorted([*_SOURCES.rglob("*.[ch]*"), *_INCLUDE.rglob("adapter.h")])
    for path in [*ours, torch.root / "version.py"]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:24]
