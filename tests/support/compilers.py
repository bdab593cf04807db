import atexit
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import gpuheap


@functools.cache
def compile_object(source, includes, *flags):
    """Return the object file of some C++ text. It lasts as long as this process.

    The compiler sees only relative paths, so ccache knows the result in any checkout.
    """
    folder = Path(tempfile.mkdtemp(prefix="gpuheap-tests-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    (folder / "source.cpp").write_text(source)
    command = ["c++", "-c", "-O1", "-fPIC", *flags, "source.cpp"]
    for number, include in enumerate(includes):
        (folder / f"include{number}").symlink_to(include)
        command.append(f"-Iinclude{number}")
    subprocess.run(
        ["ccache", *command] if shutil.which("ccache") else command, cwd=folder, check=True
    )
    return folder / "source.o"


def build_with_cmake(source, build):
    """Build a project that finds gpuheap's CMake package, as a user would."""
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    cmake = shutil.which("cmake", path=search_path)
    for arguments in (
        ["-S", source, "-B", build, f"-Dgpuheap_DIR={gpuheap.get_cmake_dir()}"],
        ["--build", build],
    ):
        result = subprocess.run([cmake, *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
