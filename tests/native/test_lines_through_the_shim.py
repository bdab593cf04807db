"""A program that calls CUDA itself is told of its own lines."""

import json
from pathlib import Path

import pytest

from support import MiB, cupti_headers
from support.checking import check
from support.native_programs import build, marked, place
from support.processes import environment
from support.warm_start import run_warm

pytestmark = pytest.mark.usefixtures("clean_slate")

OVER_THE_DRIVER = """
    #include <cuda.h>
    static int table[1024];
    static void upload_again_and_again(void) {
      CUdeviceptr block;
      cuMemAlloc(&block, sizeof(table));
      for (int at = 0; at < 1024; ++at) table[at] = at;
      for (int turn = 0; turn < 4; ++turn) {
        cuMemcpy(block, (CUdeviceptr)table, sizeof(table));  // uploaded
      }
      cuMemFree(block);
    }
    static int lose_until_refused(void) {
      CUdeviceptr block;
      while (cuMemAlloc(&block, 16 * MiB) == CUDA_SUCCESS) continue;  // lost
      return 1;
    }
    int main(int count, char** words) {
      CUcontext context;
      cuInit(0);
      cuDevicePrimaryCtxRetain(&context, 0);
      cuCtxSetCurrent(context);
      if (count > 1) return lose_until_refused();
      upload_again_and_again();
    }
"""
OVER_THRUST = """
    #include <thrust/device_vector.h>
    int main() {
      for (;;) {
        thrust::device_vector<char> scratch(MiB);
        if (!(new thrust::device_vector<char>(16 * MiB))->size()) return 0;  // lost
      }
    }
"""
OVER_CTYPES = """
    import ctypes
    cuda, context, block = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    cuda.cuInit(0)
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    cuda.cuCtxSetCurrent(context)
    while cuda.cuMemAlloc_v2(ctypes.byref(block), 16 << 20) == 0: pass
    raise SystemExit(1)
"""


@pytest.fixture
def over_the_driver(simulator):
    """It is linked against the simulated driver, and runs on whichever the loader finds."""
    headers = cupti_headers.wheel_file("cupti.h").parent
    driver = Path(simulator["LD_LIBRARY_PATH"], "libcuda.so.1")
    return build("job.c", OVER_THE_DRIVER, "-g", f"-I{headers}", driver, "-Wl,--as-needed")


def assert_loses_16_mib_a_turn(variables, line, *command):
    options = "--limit", "168MiB", "-o", "job.gpuheap"
    said = run_warm(["run", *options, *command], environment(**variables)).stderr
    assert f"The request came from {line}." in said
    assert f"{line} (160.0 MiB in 10 blocks)" in said
    report = json.loads(run_warm(["report", "--json", "-", "job.gpuheap"], environment()).stdout)
    (growth,) = (finding for finding in report["findings"] if finding["kind"] == "growth")
    assert "{file}:{line}".format(**growth["allocated_at"]) == line
    assert growth["nbytes"] == 16 * MiB


def test_loop_over_the_driver_that_runs_out(checked_cuda, over_the_driver):
    assert_loses_16_mib_a_turn(checked_cuda, place("job.c", "lost"), over_the_driver, "lose")


def test_python_job_that_runs_out_in_cudas_own_call(checked_cuda, write):
    script = write("job.py", OVER_CTYPES)
    assert_loses_16_mib_a_turn(checked_cuda, f"{Path.cwd()}/job.py:6", script)


@pytest.mark.gpu
def test_loop_over_thrust_and_the_static_runtime_that_runs_out():
    program = build("job.cu", OVER_THRUST, "-g", "-O2", "-arch=native", "-Xlinker", "--as-needed")
    assert_loses_16_mib_a_turn({"GPUHEAP_DRIVER": "cuda"}, place("job.cu", "lost"), program)


def test_needless_copy_is_pointed_out_and_a_comment_silences_it(checked_cuda, over_the_driver):
    (finding,) = check(over_the_driver, **checked_cuda).findings
    assert (finding["kind"], finding["repeats"]) == ("needless-copy", 3)
    assert finding["allocated_at"] == marked("job.c", "uploaded")
    source = Path("job.c")
    source.write_text(source.read_text().replace("uploaded", "gpuheap: ignore[needless-copy]"))
    assert check(over_the_driver, **checked_cuda).findings == []
