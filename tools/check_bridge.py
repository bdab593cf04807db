"""Compiles, links and lints the bridge against the oldest and the newest PyTorch that it knows.

Usage: python tools/check_bridge.py FOLDER. The folder keeps what is needed of each wheel.
"""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from gpuheap._adapters.torch import build, interface

NEEDED = ("torch/include/c10/", "torch/include/torch/headeronly/", "torch/lib/libc10")
NEEDED += ("torch/include/ATen/core/CachingHostAllocator.h", "torch/lib/libtorch_cpu.so")


def unpack(version: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        # Nothing is installed, so constraints on what may be installed do not apply.
        unconstrained = os.environ | {"PIP_CONSTRAINT": os.devnull}
        wanted = ["--dest", scratch, f"torch==={version}"]
        subprocess.run([*download, *wanted], check=True, env=unconstrained)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            members = [name for name in wheel.namelist() if name.startswith(NEEDED)]
            wheel.extractall(Path(scratch, "unpacked"), members)
        Path(scratch, "unpacked").rename(folder)


def check(version: str, folder: Path) -> None:
    if not folder.exists():
        unpack(version, folder)
    torch = build.PyTorch(folder / "torch", version, cuda_version="13")
    build.compile_library(torch, build.BRIDGE_SOURCE, folder / "bridge.so")
    print(f"The bridge builds against PyTorch {version}.")
    benchmarks = Path(__file__).parents[1] / "benchmarks"
    sources = build.BRIDGE_SOURCE, benchmarks / "latency.cpp", benchmarks / "scale_pytorch.cpp"
    tidy = [Path(sys.executable).with_name("clang-tidy"), "--quiet", *sources]
    subprocess.run([*tidy, "--", *build.compile_flags(torch)], check=True)


if __name__ == "__main__":
    root = Path(sys.argv[1]).absolute()
    root.mkdir(parents=True, exist_ok=True)
    for major, minor in interface.OLDEST, interface.NEWEST:
        check(f"{major}.{minor}.0", root / f"{major}.{minor}")
