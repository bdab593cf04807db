import re
import subprocess
from pathlib import Path

import gpuheap
from gpuheap import _core


def symbols(library, which):
    listed = subprocess.check_output(
        ["nm", "--dynamic", which, "--portability", library], text=True
    )
    return {line.split()[0] for line in listed.splitlines()}


def test_library_exports_its_c_calls_and_what_the_bindings_need():
    headers = "".join(path.read_text() for path in Path(gpuheap.get_include()).rglob("*.h"))
    declared = set(re.findall(r"\b(gpuheap[A-Z]\w+|InitializeInjection)\(", headers))
    exported = symbols(Path(_core.__file__).with_name("libgpuheap.so"), "--defined-only")
    assert exported - symbols(_core.__file__, "--undefined-only") == declared
