"""Work on the streams that NVIDIA's libraries make for themselves."""

import subprocess

import pytest

from support import cupti_headers
from support.checking import check, check_source

# Two fills of one block, on two streams with no order. The four letters of its argument say whether
# the library or the program makes the first stream and the second, and queues the two fills.
PROGRAM = """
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
      return cuStreamCreate(made, flags);
    }
    CUresult fill_by_library(CUdeviceptr block, unsigned char value, size_t size, CUstream stream) {
      return cuMemsetD8Async(block, value, size, stream);
    }
"""


@pytest.fixture(scope="module")
def program(simulator, tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    compiler = ["cc", f"-I{cupti_headers.wheel_file('cupti.h').parent}"]
    driver = f"{simulator['LD_LIBRARY_PATH']}/libcuda.so.1"
    library, built = folder / "libcudnn.so.9", folder / "job"
    for source, output, more in (
        (LIBRARY, library, ["-shared", "-fPIC"]),
        (PROGRAM, built, [library]),
    ):
        command = [*compiler, "-xc", "-", "-xnone", *more, driver, "-o", output]
        subprocess.run(command, input=source, text=True, check=True)
    return built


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
def test_library_answers_for_its_own_streams_alone(checked_cuda, program, who, is_race):
    checked = check("--", program, who, **checked_cuda)
    wanted = (1, ["stream-race"]) if is_race else (0, [])
    assert (checked.returncode, checked.kinds) == wanted, checked.stderr


@pytest.mark.gpu
def test_grouped_convolutions_and_batch_norms_of_cudnn_get_no_finding():
    program = """
        import torch
        for groups, side in (2, 4), (2, 5), (3, 8), (4, 16):
            width = 2 * groups
            for kind in torch.nn.Conv2d, torch.nn.ConvTranspose2d:
                layers = kind(width, width, 3, padding=1, groups=groups), torch.nn.BatchNorm2d(width)
                images = torch.rand(2, width, side, side, device="cuda", requires_grad=True)
                torch.nn.Sequential(*layers).cuda()(images).square().sum().backward()
    """
    checked = check_source(program, GPUHEAP_DRIVER="cuda")
    assert (checked.returncode, checked.kinds) == (0, []), checked.stderr
