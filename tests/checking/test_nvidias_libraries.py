"""What NVIDIA's libraries do on their own streams and in their own workspaces."""

import subprocess

import pytest

from support import cupti_headers
from support.checking import check, check_source

# Two fills of one block, on two streams with no order. The four letters of its argument say whether
# the library or the program makes the first stream and the second, and queues the two fills.
FILLS = """
    #include <cuda.h>
    CUresult stream_of_library(CUstream*, unsigned);
    CUresult fill_by_library(CUdeviceptr, unsigned char, size_t, CUstream);
    int main(int count, char** words) {
      const char* who = words[1];
      CUcontext context;
      CUstream streams[2];
      CUdeviceptr block;
      cuInit(0);
      cuDevicePrimaryCtxRetain(&context, 0);
      cuCtxSetCurrent(context);
      stream_of_library(&streams[0], CU_STREAM_NON_BLOCKING);
      cuStreamDestroy(streams[0]);  // The next stream may get its handle.
      for (int i = 0; i < 2; ++i)
        (who[i] == 'L' ? stream_of_library : cuStreamCreate)(&streams[i], CU_STREAM_NON_BLOCKING);
      cuMemAlloc(&block, 4096);
      (who[2] == 'L' ? fill_by_library : cuMemsetD8Async)(block, 1, 4096, streams[0]);
      (who[3] == 'L' ? fill_by_library : cuMemsetD8Async)(block, 2, 4096, streams[1]);
      return cuMemFree(block);
    }
"""
LIBRARY = """
    #include <cuda.h>
    CUresult stream_of_library(CUstream* made, unsigned flags) {
      return cuStreamCreateWithPriority(made, flags, 0);
    }
    CUresult fill_by_library(CUdeviceptr block, unsigned char value, size_t size, CUstream stream) {
      return cuMemsetD8Async(block, value, size, stream);
    }
    CUresult upload_by_library(CUdeviceptr block, const void* from, size_t size, CUstream stream) {
      return cuMemcpyHtoDAsync(block, from, size, stream);
    }
"""
# The source changes under each upload. Those that come after a line's first few are checked apart.
UPLOADS = """
    #include <cuda.h>
    CUresult upload_by_library(CUdeviceptr, const void*, size_t, CUstream);
    int main() {
      CUcontext context;
      CUdeviceptr block;
      char* source;
      cuInit(0);
      cuDevicePrimaryCtxRetain(&context, 0);
      cuCtxSetCurrent(context);
      cuMemAlloc(&block, 100);
      cuMemHostAlloc((void**)&source, 100, 0);
      for (int turn = 0; turn < 6; ++turn) {
        upload_by_library(block, source, 100, 0);
        ++source[16];
        cuStreamSynchronize(0);
      }
      return cuMemFree(block);
    }
"""


@pytest.fixture
def build(simulator, tmp_path):
    """Builds a program over a library that has the name of one of NVIDIA's."""
    compiler = ["cc", f"-I{cupti_headers.wheel_file('cupti.h').parent}", "-xc", "-", "-xnone"]
    driver = f"{simulator['LD_LIBRARY_PATH']}/libcuda.so.1"

    def compiled(source, name, *more):
        command = [*compiler, *more, driver, "-o", tmp_path / name]
        subprocess.run(command, input=source, text=True, check=True)
        return tmp_path / name

    return lambda source, name: compiled(source, "job", compiled(LIBRARY, name, "-shared", "-fPIC"))


@pytest.mark.parametrize(
    ("who", "is_race"),
    [
        ("LLLL", False),
        ("LPLL", False),
        ("PLLL", False),
        ("PPLL", True),
        ("LPLP", True),
        ("PLPL", True),
    ],
)
def test_library_answers_for_its_own_streams_alone(checked_cuda, build, who, is_race):
    checked = check("--", build(FILLS, "libcudnn.so.9"), who, **checked_cuda)
    wanted = (1, ["stream-race"]) if is_race else (0, [])
    assert (checked.returncode, checked.kinds) == wanted, checked.stderr


@pytest.mark.parametrize(
    ("library", "kinds"), [("libcusolver.so.12", []), ("libcublas.so.13", ["host-race"])]
)
def test_only_a_solver_may_change_what_it_uploads(checked_cuda, build, library, kinds):
    checked = check("--", build(UPLOADS, library), **checked_cuda)
    assert (checked.returncode, checked.kinds) == (len(kinds), kinds), checked.stderr


def test_solver_is_known_on_a_line_that_has_uploaded_for_others(checked_cuda, build):
    solver = build(UPLOADS, "libcusolver.so.12").with_name("libcusolver.so.12")
    program = f"""
        import ctypes, gpuheap
        from support.cuda_calls import cuda, made_by
        cuda("cuInit", 0)()
        cuda("cuCtxSetCurrent", made_by("cuDevicePrimaryCtxRetain", 0))()
        block, source = gpuheap.heap().alloc(100), made_by("cuMemHostAlloc", 100, 0)
        by_program = ctypes.CDLL("libcuda.so.1").cuMemcpyHtoDAsync_v2
        by_solver = ctypes.CDLL("{solver}").upload_by_library
        for turn, upload in enumerate(5 * [by_program] + [by_solver]):
            ctypes.memset(source, turn, 100)
            assert upload(*map(ctypes.c_void_p, (block.ptr, source, 100, 0))) == 0
            if upload is by_solver:
                ctypes.memset(source, 9, 4)
            cuda("cuStreamSynchronize", 0)()
    """
    checked = check_source(program, **checked_cuda)
    assert (checked.returncode, checked.kinds) == (0, []), checked.stderr


@pytest.mark.gpu
def test_grouped_convolutions_batch_norms_and_eigenvalues_get_no_finding():
    program = """
        import torch
        for groups, side in (2, 4), (2, 5), (3, 8), (4, 16):
            width = 2 * groups
            for kind in torch.nn.Conv2d, torch.nn.ConvTranspose2d:
                convolution = kind(width, width, 3, padding=1, groups=groups)
                network = torch.nn.Sequential(convolution, torch.nn.BatchNorm2d(width)).cuda()
                images = torch.rand(2, width, side, side, device="cuda", requires_grad=True)
                network(images).square().sum().backward()
        torch.linalg.eig(torch.randn(4, 5, 5, device="cuda"))
    """
    checked = check_source(program, GPUHEAP_DRIVER="cuda")
    assert (checked.returncode, checked.kinds) == (0, []), checked.stderr
