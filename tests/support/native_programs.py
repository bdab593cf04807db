"""Building small programs that have no Python in them, and finding their marked lines."""

import subprocess
from pathlib import Path
from textwrap import dedent

import gpuheap
from gpuheap import _core

_LIBRARY = Path(_core.__file__).with_name("libgpuheap.so")
_PRELUDE = "#include <gpuheap/gpuheap.h>\n#define MiB (1 << 20)\n"


def build(name, text, *flags, output="a.out"):
    """Write a source in the working folder, and link it with gpuheap's C calls."""
    Path(name).write_text(_PRELUDE + dedent(text))
    compiler = {".c": "cc", ".cpp": "c++", ".cu": "nvcc"}[Path(name).suffix]
    link = [f"-L{_LIBRARY.parent}", "-lgpuheap", "-Xlinker", f"-rpath={_LIBRARY.parent}"]
    subprocess.run(
        [compiler, f"-I{gpuheap.get_include()}", name, *flags, *link, "-o", output], check=True
    )
    return f"./{output}"


def marked(name, word):
    """The line that ends in a comment of that word, as JSON names it."""
    lines = Path(name).read_text().splitlines()
    (number,) = (at for at, line in enumerate(lines, 1) if line.endswith(f"// {word}"))
    return {"file": str(Path(name).resolve()), "line": number}


def place(name, word):
    return "{file}:{line}".format(**marked(name, word))
