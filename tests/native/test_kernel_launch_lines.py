"""The line of a launch, among the functions that nvcc puts between it and the runtime."""

import shutil

import pytest

from support.native_programs import build, place

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

# A launch asks for too much here, so that the summary names its line without a GPU.
RUNTIME = """
    int cudaLaunchKernel() { void* block; return !gpuheapAlloc(&block, 128 * MiB); }
    int __cudaLaunchKernel() { return !cudaLaunchKernel(); }
"""
IDLE_CALLS = "RegisterFatBinary RegisterFatBinaryEnd UnregisterFatBinary RegisterFunction "
IDLE_CALLS += "InitModule PushCallConfiguration PopCallConfiguration GetKernel"
PROGRAM = """
    namespace own { __global__ void plain(int*) {} }
    extern "C" __global__ void unmangled(int*) {}
    static __global__ __noinline__ void local(int*) {}
    template <class Body> __global__ void generic(Body) {}
    int main(int, char** words) {
      auto body = [] __device__ {};
      if (*words[1] == 'p') own::plain<<<1, 1>>>(nullptr);  // plain
      if (*words[1] == 'u') unmangled<<<1, 1>>>(nullptr);  // unmangled
      if (*words[1] == 'l') local<<<1, 1>>>(nullptr);  // local
      if (*words[1] == 'g') generic<<<1, 1>>>(body);  // generic
      return 1;
    }
"""


@pytest.mark.parametrize("flags", ["-g -O0", "-g -O2", "-O0"])
def test_launch_is_named_and_not_the_kernels_definition(gpuheap, flags):
    idle = "".join(f"long __cuda{name}() {{ return 0; }}\n" for name in IDLE_CALLS.split())
    build("runtime.c", RUNTIME + idle, "-c", output="runtime.o")
    options = "--extended-lambda", "--cudart=none", "--cudadevrt=none", "-w"
    program = build("job.cu", PROGRAM, "runtime.o", *options, *flags.split())
    for kernel in "plain", "unmangled", "local", "generic":
        said = gpuheap("run", "--limit", "64MiB", "--", program, kernel).stderr
        asker = f"{place('job.cu', kernel)}." if "-g" in flags else "main in "
        assert f"The request came from {asker}" in said
