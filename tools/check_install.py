"""Installs gpuheap outside the checkout in each form that it comes in, and uses it there.

The wheel is built from the source distribution, as pip does to install one, so two builds cover
three forms. Both are isolated, and the environment has only the declared dependencies.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = ROOT / "src" / "gpuheap"
ROUND_TRIP = "....gpuheap...., after copying 22 bytes\n"

# These give the compiler the same flags and relative paths, so ccache has the results already.
LIKE_THE_CHECKOUTS_BUILD = {
    "CMAKE_EXECUTABLE": str(Path(sys.executable).with_name("cmake")),
    "SKBUILD_BUILD_DIR": "build/wheel",
}

# The libraries of CUDA and NVIDIA, and the calls of the driver, the runtime, NVRTC and NVML.
CUDA_LINK = re.compile(r"\(NEEDED\).*\[(lib(?:cu|nv).*)\]| UND ((?:cu|cuda|nvrtc|nvml)[A-Z]\w*)")


def run(*command: str | Path) -> str:
    """Return its output, in an environment that cannot lead back to the checkout."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYTHON", "GPUHEAP_", "GIT_", "LD_LIBRARY_PATH"))
    }
    # CMake and Ninja are in the checkout's environment.
    search_path = f"{os.environ['PATH']}{os.pathsep}{Path(sys.executable).parent}"
    variables |= {"GPUHEAP_DRIVER": "host", "PATH": search_path} | LIKE_THE_CHECKOUTS_BUILD
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    said = f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}"
    require(result.returncode == 0, said)
    return result.stdout


def require(condition: object, failure: str) -> None:
    if not condition:
        sys.exit(failure)


def build_wheel(python: Path, folder: Path) -> Path:
    build = "import sys, scikit_build_core.build as b; b.build_sdist(sys.argv[1])"
    run("env", "-C", ROOT, sys.executable, "-c", build, folder)
    (sdist,) = folder.glob("*.tar.gz")
    run(python, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", "-w", folder, sdist)
    (wheel,) = folder.glob("*.whl")
    return wheel


def commit_checkout(repository: Path) -> str:
    """Return the URL of a repository with the checkout as it is now, committed or not."""
    run("git", "init", "--bare", repository)
    git = "git", "-C", ROOT, f"--git-dir={repository}", "--work-tree=."
    run(*git, "add", "--all")
    run(*git, "-c", "user.name=check", "-c", "user.email=check@invalid", "commit", "-m", "Check")
    return f"git+{repository.as_uri()}"


def check_no_link_to_cuda(wheel: Path, folder: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if archive.read(name).startswith(b"\x7fELF")]
        require("gpuheap/libgpuheap.so" in names, f"The wheel's shared objects are only {names}.")
        for name in names:
            tables = run("readelf", "-W", "--dynamic", "--dyn-syms", archive.extract(name, folder))
            links = [library or call for library, call in CUDA_LINK.findall(tables)]
            # The shim is loaded only in the place of a driver, to which that name then leads.
            expected = ["libcuda-driver.so"] if name.endswith("_shim.so") else []
            require(links == expected, f"{name} has these links to CUDA: {links}.")


def check_installation(python: Path, folder: Path) -> None:
    shutil.copytree(ROOT / "examples", folder)
    os.chdir(folder)
    ask = "import gpuheap as g; print(g.__path__[0], g.get_include(), g.get_cmake_dir(), sep='\\n')"
    package, include, cmake_dir = map(Path, run(python, "-c", ask).splitlines())
    require(package.is_relative_to(python.parents[1]), f"gpuheap was imported from {package}.")
    check_files(package)
    check_main_job(python.with_name("gpuheap"))
    check_c_example(include, cmake_dir)


def check_files(package: Path) -> None:
    """Among them are the bridge's sources, the kernels' headers and the page's assets."""
    wanted = (path.relative_to(SOURCES) for path in SOURCES.rglob("*") if path.is_file())
    wanted = (path for path in wanted if "__pycache__" not in path.parts)
    missing = [str(path) for path in wanted if not (package / path).exists()]
    require(not missing, f"The package lacks {', '.join(missing)}.")


def check_main_job(gpuheap: Path) -> None:
    run(gpuheap, "run", "--json", "usage.json", "fragmentation.py")
    usage = json.loads(Path("usage.json").read_text())
    require(usage["stitched_allocations"] == 1, f"The example did not stitch one block: {usage}")
    run(gpuheap, "run", "-o", "job.gpuheap", "fragmentation.py")
    told = json.loads(run(gpuheap, "report", "--html", "job.html", "--json", "-", "job.gpuheap"))
    require(told["peak_live_bytes"] == usage["peak_live_bytes"], "The report has another peak.")
    page = Path("job.html").read_text("utf-8")
    require("fragmentation.py:7" in page, "The page does not name the line that holds the peak.")
    require("plotly.js v" in page, "The page has no charts.")


def check_c_example(include: Path, cmake_dir: Path) -> None:
    library = cmake_dir.parent
    linking = f"-L{library}", f"-Wl,-rpath,{library}", "-lgpuheap"
    run("cc", f"-I{include}", "c/round_trip.c", *linking, "-o", "round_trip")
    run("cmake", "-S", "c", "-B", "build", f"-Dgpuheap_DIR={cmake_dir}")
    run("cmake", "--build", "build")
    for program in "./round_trip", "build/round_trip":
        printed = run(program)
        require(printed == ROUND_TRIP, f"{program} printed {printed!r}.")


def main(scratch: Path) -> None:
    os.chdir(scratch)
    # The machine's own CMake may be much older than the one that builds the wheels below.
    run("cmake", "-S", ROOT, "-B", "configured", f"-DPython_EXECUTABLE={sys.executable}")
    run(sys.executable, "-m", "venv", "environment")
    python = scratch / "environment" / "bin" / "python"
    wheel = build_wheel(python, scratch / "dist")
    check_no_link_to_cuda(wheel, scratch / "unpacked")
    print("The source distribution builds a wheel that has no link to CUDA.")
    for form, source in ("wheel", wheel), ("git URL", commit_checkout(scratch / "gpuheap.git")):
        run(python, "-m", "pip", "install", "--no-compile", source)
        check_installation(python, scratch / f"used from a {form}")
        run(python, "-m", "pip", "uninstall", "--yes", "gpuheap")
        print(f"Installed from a {form}, gpuheap runs, records, reports and links from C.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="gpuheap-install-") as temporary:
        main(Path(temporary).resolve())
