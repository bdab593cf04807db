"""Kernels with no bound test. The simulator has a host function for each.

Each method returns the launch, a callable with no Python frame, so the caller's line is the one
that the checker sees.
"""

import ctypes
import functools
import os
import struct

from support import compiled_kernels
from support.cuda_calls import cuda, made_by
from support.devices import handle_of

SOURCE = b"""
extern "C" __global__ void write_bytes(unsigned char* p, long long at, long long n, int value) {
  for (long long i = threadIdx.x; i < n; i += blockDim.x) p[at + i] = value;
}
__device__ int sink;
extern "C" __global__ void read_bytes(unsigned char* p, long long at, long long n, int value) {
  for (long long i = threadIdx.x; i < n; i += blockDim.x) atomicAdd(&sink, p[at + i]);
}
extern "C" __global__ void idle() {}
namespace tables {
struct Table {
  long long used;
  unsigned char* slots[15];
};
__global__ void mark_used(Table table) {
  for (long long i = 0; i < table.used; ++i) *table.slots[i] = 1;
}
}
// The checker takes these three for a library's, by their names.
extern "C" __global__ void gemm_of_table(tables::Table table) {
  for (long long i = 0; i < table.used; ++i) atomicAdd(&sink, *table.slots[i]);
}
extern "C" __global__ void cupy_sum__bytes(unsigned char* p, long long at, long long n, int value) {
  for (long long i = threadIdx.x; i < n; i += blockDim.x) atomicAdd(&sink, p[at + i]);
}
struct Lists {
  unsigned char *targets[64], *sources[64];
  char sizes_and_chunks[2120];
};
extern "C" __global__ void at6native25multi_tensor_apply_kernel18TensorListMetadataILi2E(Lists of) {
  atomicAdd(&sink, *of.targets[0] + *of.sources[0]);
}
extern "C" __global__ void poll_flag(volatile int* flag) {
  for (int naps = 0; *flag == 0; ++naps) {
    if (naps == 30000) asm("trap;");
    __nanosleep(1000000);
  }
}
extern "C" __global__ void give_up() { asm("trap;"); }
"""
MARK_USED = "_ZN6tables9mark_usedENS_5TableE"
FOREACH = "at6native25multi_tensor_apply_kernel18TensorListMetadataILi2E"
# The parameters of each kernel, as `struct` packs them.
PARAMETERS = {
    **dict.fromkeys(["write_bytes", "read_bytes", "cupy_sum__bytes"], "Qqqi"),
    **dict.fromkeys([MARK_USED, "gemm_of_table"], ("16Q",)),
    FOREACH: ("128Q2120x",),
    "poll_flag": "Q",
    **dict.fromkeys(["idle", "give_up"], ""),
}


class Launches:
    def write(self, ptr, at, nbytes, stream, value=1):
        return self._launch("write_bytes", stream, ptr, at, nbytes, value)

    def read(self, ptr, at, nbytes, stream):
        return self._launch("read_bytes", stream, ptr, at, nbytes, 0)


class HostLaunches(Launches):
    def _launch(self, name, stream, ptr, at, nbytes, value):
        def write_bytes():
            ctypes.memset(ptr + at, value, nbytes)

        def read_bytes():
            ctypes.string_at(ptr + at, nbytes)

        return functools.partial(stream.call, locals()[name])


class CudaLaunches(Launches):
    """By the driver's `call`. With `packed` the arguments go in an `extra` buffer, as cuBLAS's do.

    A launch keeps the bytes that it passes as its `arguments`.
    """

    def __init__(self, call="cuLaunchKernel", packed=False):
        self._call, self._packed, self._kernels = call, packed, _load_kernels()

    def mark_used(self, used, unused, stream):
        """Write a byte through each `used` pointer. All of them are in one large argument."""
        return self._launch(MARK_USED, stream, len(used), *[*used, *unused, *[0] * 15][:15])

    def multiply(self, used, unused, stream):
        """Like `mark_used`, but it only reads, and has the name of a matrix product."""
        return self._launch("gemm_of_table", stream, len(used), *[*used, *unused, *[0] * 15][:15])

    def sum(self, ptr, nbytes, stream):
        """It has the name of a kernel of CuPy's."""
        return self._launch("cupy_sum__bytes", stream, ptr, 0, nbytes, 0)

    def compare_lists(self, targets, sources, stream):
        """Like an optimizer's kernel of PyTorch's, launched for the first tensor of each list."""
        lists = [[*each, *[0] * 64][:64] for each in (targets, sources)]
        return self._launch(FOREACH, stream, *lists[0], *lists[1])

    def poll(self, flag, stream):
        """Hold the stream until the host sets a pinned word, and fault after half a minute."""
        return self._launch("poll_flag", stream, flag)

    def give_up(self, stream):
        return self._launch("give_up", stream)

    def idle(self, stream):
        return self._launch("idle", stream)

    def _launch(self, name, stream, *values):
        from cuda.bindings import driver

        formats = PARAMETERS[name]
        packed = struct.pack("".join(formats), *values)
        arguments = ctypes.create_string_buffer(packed, len(packed))
        start, size = ctypes.addressof(arguments), ctypes.c_size_t(len(packed))
        offsets = [struct.calcsize("".join(formats[:index])) for index in range(len(formats))]
        pointer_follows, size_follows, end = 1, 2, 0
        passed = (
            (None, _pointers(pointer_follows, start, size_follows, ctypes.addressof(size), end))
            if self._packed
            else (_pointers(*(start + offset for offset in offsets)), None)
        )
        shape = driver.CUlaunchConfig()
        shape.gridDimX = shape.gridDimY = shape.gridDimZ = shape.blockDimY = shape.blockDimZ = 1
        shape.blockDimX, shape.hStream = 512, handle_of(stream)
        if self._call.startswith("cuLaunchKernelEx"):
            leading = shape.getPtr(), self._kernels[name]
        else:
            leading = self._kernels[name], 1, 1, 1, shape.blockDimX, 1, 1, 0, handle_of(stream)
        launch = cuda(self._call, *leading, *passed)
        launch.arguments, launch.keeps_alive = arguments, (size, shape)
        return launch


def _pointers(*addresses):
    return (ctypes.c_void_p * len(addresses))(*addresses)


@functools.cache
def _load_kernels():
    """All at once, since loading may wait for a stream that a test has stalled.

    `write_bytes` is a CUfunction. The others are a CUkernel each, as PyTorch's are.
    """
    from gpuheap._base import nvrtc

    compiled_kernels.share_between_programs()
    cuda("cuInit", 0)()
    write_bytes = nvrtc.load_kernel(0, SOURCE, "write_bytes")
    cuda("cuCtxSetCurrent", write_bytes.context)()
    image = nvrtc.compile_kernel(SOURCE, nvrtc.architecture_of(0))
    library = made_by("cuLibraryLoadData", image, None, None, 0, None, None, 0)
    kernels = {}
    for name in PARAMETERS:
        assert b"\0" + name.encode() + b"\0" in image  # The simulator would not notice.
        kernels[name] = made_by("cuLibraryGetKernel", library, name.encode())
        made_by("cuKernelGetFunction", kernels[name])
    return kernels | {"write_bytes": write_bytes.function}


def launches():
    return {"host": HostLaunches, "cuda": CudaLaunches}[os.environ["GPUHEAP_DRIVER"]]()
