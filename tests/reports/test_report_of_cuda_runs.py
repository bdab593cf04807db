"""What libraries and the driver take for themselves, on the simulated driver and on a GPU."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support import MiB, cupti_headers
from support.processes import environment
from support.programs import run
from support.warm_start import run_warm

pytestmark = pytest.mark.usefixtures("clean_slate")

START_CUDA = """
    import ctypes, gpuheap
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    cuda.cuInit(0)
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    cuda.cuCtxSetCurrent(context)
"""
PLANNER = """
    #include <cuda.h>
    int plan(__typeof__(cuMemAlloc)* allocate) {
      CUdeviceptr tables;
      return allocate(&tables, 2 << 20) == CUDA_SUCCESS;
    }
"""
# The job and this NVML take turns, so that each figure is read once. Its pid is that of another
# namespace.
NVML = """
    import types
    class NVMLError(Exception): pass
    def nvmlInit():
        global steps
        steps = open("steps")
    def nvmlDeviceGetCount(): return 1
    def nvmlDeviceGetHandleByIndex(index): return index
    def nvmlDeviceGetComputeRunningProcesses(card):
        used = steps.readline()
        with open("read", "w"): pass
        return [types.SimpleNamespace(pid=1, usedGpuMemory=int(used))]
"""


def reported(script, **variables):
    finished = run_warm(["run", "-o", "job.gpuheap", script], environment(**variables))
    assert finished.returncode == 0, finished.stderr
    return report_of_job()


def report_of_job():
    return json.loads(run_warm(["report", "--json", "-", "job.gpuheap"], environment()).stdout)


def growth(report):
    return [each for each in report["findings"] if each["kind"] == "growth"]


@pytest.mark.parametrize("order", [1, -1], ids=["outer loaded first", "inner loaded first"])
def test_block_is_named_after_the_library_that_the_program_called(simulator, write, order):
    source = write("call.c", "int call(int (*next)(void*), void* last) { return next(last); }")
    headers = cupti_headers.wheel_file("cupti.h").parent
    for name, file in ("libcusolver.so.12", source), ("libcufft.so.12", write("plan.c", PLANNER)):
        subprocess.run(["cc", "-shared", "-fPIC", f"-I{headers}", file, "-o", name], check=True)
    program = f"""{START_CUDA}
    loaded = map(ctypes.CDLL, ["./libcusolver.so.12", "./libcufft.so.12"][::{order}])
    outer, inner = [*loaded][::{order}]
    outer.call(inner.plan, cuda.cuMemAlloc_v2)
    """
    peak = reported(write("job.py", program), **simulator)["traces"][0]["peak"]
    assert [each["label"] for each in peak["by_name"]] == ["cuSOLVER handles"]


def test_blocks_that_cufft_allocates_are_called_plans(simulator, write):
    headers = cupti_headers.wheel_file("cupti.h").parent
    compiler = ["cc", "-shared", "-fPIC", f"-I{headers}", write("plan.c", PLANNER)]
    subprocess.run([*compiler, "-o", "libcufft.so.12"], check=True)
    program = f"""{START_CUDA}
    cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), 1 << 20)
    for length in range(10):
        ctypes.CDLL("./libcufft.so.12").plan(cuda.cuMemAlloc_v2)
    """
    report = reported(write("job.py", program), **simulator)
    (finding,) = growth(report)
    assert (finding["allocated_at"]["line"], finding["nbytes"]) == (9, 2 * MiB)
    assert "They are cuFFT plans" in finding["message"]
    names = {each["label"]: each["nbytes"] for each in report["traces"][0]["peak"]["by_name"]}
    assert names == {"cuFFT plans": 20 * MiB, "(unnamed)": MiB}


def test_drivers_count_is_recorded(simulator, write, tmp_path):
    write("stand_ins/pynvml.py", NVML)
    os.mkfifo("steps")
    os.mkfifo("read")
    program = """
        import gpuheap, time
        block = gpuheap.heap().alloc("64MiB")
        # A reading from just after a heap has changed is distrusted.
        time.sleep(0.03)
        with open("steps", "w") as steps:
            for mebibytes in 600, 700, 650:
                print(mebibytes << 20, file=steps, flush=True)
                open("read").read()
    """
    report = reported(write("job.py", program), PYTHONPATH=str(tmp_path / "stand_ins"), **simulator)
    (trace,) = report["traces"]
    assert trace["peak_outside_bytes"] + trace["peak_held_bytes"] == 700 * MiB


def source_of(place):
    return Path(place["file"]).read_text().splitlines()[place["line"] - 1]


@pytest.mark.gpu
def test_pytorch_grows_in_every_kind_of_memory():
    run("recorded.grows", options=["-o", "job.gpuheap"], GPUHEAP_DRIVER="cuda")
    report = report_of_job()
    found = {
        (each["memory"], source_of(each["allocated_at"]).strip()): each["message"]
        for each in growth(report)
        if each["allocated_at"]
    }
    assert ("pinned", "kept.append(torch.empty(1 << 20, pin_memory=True)[:8])") in found
    assert "cuFFT plans" in found["device", "torch.fft.fft(signal)"]
    assert "cuBLAS workspaces" in found["device", "square @ square"]
    assert ("graph pools", 'torch.zeros(32 << 20, device="cuda")') in found
    assert report["traces"][0]["gap"]["parts"][0]["kind"] == "graph pools"


@pytest.mark.gpu
def test_peak_in_backward_is_put_down_to_the_loss():
    run("recorded.peaks_in_backward", options=["-o", "job.gpuheap"], GPUHEAP_DRIVER="cuda")
    report = report_of_job()
    lines = report["traces"][0]["peak"]["by_forward_line"]
    largest = next(each for each in lines if each["forward_at"])
    assert "cross_entropy" in source_of(largest["forward_at"])
    assert [each["kind"] for each in report["findings"] if each["kind"] != "leak"] == []
