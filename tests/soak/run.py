"""Builds the soak, and runs it. The cuda driver needs nvcc.

The soak looks at more than the installed library exports, so it is built with the heap's sources,
and with their assertions on.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nvidia

ROOT = Path(__file__).absolute().parents[2]
LAYERS_LEFT_OUT = "check", "frontends"
FLAGS = "-std=c++20", "-O2", "-Icpp"
LINKERS = {
    "host": ["c++", "-pthread", "tests/soak/on_host.cpp"],
    "cuda": ["nvcc", "-arch=native", "tests/soak/on_cuda.cu"],
}


def build(driver: str, program: Path) -> None:
    cuda_h = next(found for home in nvidia.__path__ for found in Path(home).rglob("cuda.h"))
    compiler = ["ccache", "c++"] if shutil.which("ccache") else ["c++"]

    def compile_source(source: Path) -> Path:
        output = program.with_name("-".join(source.parts)).with_suffix(".o")
        command = [*compiler, *FLAGS, "-isystem", cuda_h.parent, "-c", source, "-o", output]
        subprocess.run(
            command, cwd=ROOT, check=True, env=os.environ | {"CCACHE_BASEDIR": str(ROOT)}
        )
        return output

    sources = [path.relative_to(ROOT) for path in (ROOT / "cpp").rglob("*.cpp")]
    sources = [source for source in sources if source.parts[1] not in LAYERS_LEFT_OUT]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_source, [Path("tests/soak/soak.cpp"), *sources]))
    subprocess.run([*LINKERS[driver], *FLAGS, *objects, "-o", program], cwd=ROOT, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("driver", choices=LINKERS)
    parser.add_argument("operations", type=int)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch, "soak")
        build(options.driver, program)
        sys.exit(subprocess.call([program, str(options.operations), str(options.seed)]))
