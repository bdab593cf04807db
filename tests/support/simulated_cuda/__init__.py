"""A simulated NVIDIA driver and CUPTI for a child process, built against their real headers.

It tests gpuheap's logic, and proves nothing about a GPU.
"""

import re
import subprocess
from pathlib import Path

import gpuheap
from gpuheap import _core
from support import cupti_headers
from support.compilers import compile_object

HERE = Path(__file__).parent


def calls_named_by_core():
    core = Path(_core.__file__).with_name("libgpuheap.so").read_bytes()
    return {name.decode() for name in re.findall(rb"\bcu[A-Z]\w+", core)}


def simulated_cuda(folder, lacks=lambda call: False):
    """Return the variables under which a process loads it. An older driver `lacks` some calls."""
    library, script = folder / "libcuda.so.1", folder / "exports.map"
    hidden = "".join(f"{call}; " for call in filter(lacks, calls_named_by_core()))
    script.write_text(f"{{ global: *; {hidden and 'local:'} {hidden}}};")
    linking = f"-Wl,-soname,{library.name},-Bsymbolic,--version-script={script}"
    subprocess.run(["c++", "-shared", linking, _object_file(), "-o", library], check=True)
    folders = dict.fromkeys(["LD_LIBRARY_PATH", "SIMULATED_KERNEL_FOLDER"], str(folder))
    return folders | {"GPUHEAP_DRIVER": "cuda", "GPUHEAP_CUPTI": str(library)}


def _object_file():
    includes = HERE, HERE / "stand_ins", gpuheap.get_include()
    includes += (cupti_headers.wheel_file("cupti.h").parent,)
    return compile_object("\n".join(_entry_points()), includes, "-std=c++20")


def _entry_points():
    sources = "".join(header.read_text() for header in HERE.glob("*.hpp"))
    wanted = calls_named_by_core() | set(re.findall(r"answer\(const (\w+)_params&", sources))
    names = {number: name for name, number in cupti_headers.call_numbers().items()}
    yield '#include "callbacks.hpp"\nusing namespace simulated;'
    yield "const char* const simulated::kCallNames[] = {"
    yield from (f'"{names[id]}",' if id in names else "nullptr," for id in range(max(names) + 1))
    yield "};"
    for name, members in cupti_headers.parameters().items():
        if (plain := cupti_headers.plain_form(name)) not in wanted:
            continue
        declared = ", ".join(f"{kind} {member}" for kind, member in members)
        given = ", ".join(member for _, member in members)
        # cuda.h has declared the name itself, or has made it a macro for another version.
        yield f'CUresult entry_{name}({declared}) asm("{name}");'
        yield f"CUresult entry_{name}({declared}) {{"
        yield f"  return call(CUPTI_DRIVER_TRACE_CBID_{name},"
        yield f"              {name}_params{{{given}}}, {plain}_params{{{given}}});\n}}"
