import functools
import gc
import signal
import subprocess
import sys

import pytest

import gpuheap
from gpuheap import _core
from support import c_calls
from support.devices import CudaDevice, HostDevice
from support.simulated_cuda import simulated_cuda

pytest_plugins = ["support.commands", "support.live_jobs"]


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")
    parser.addoption("--require-browser", action="store_true", help="the same for Chromium")


def pytest_sessionstart():
    # A shell's background job ignores Ctrl-C, and so would the programs that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def gpu_problem():
    # In another process, so that this one can still fork.
    probe = "from gpuheap._base import drivers; print(drivers.cuda_problem() or '', end='')"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True).stdout


def pytest_collection_finish():
    gc.freeze()  # A heap that is short of memory collects garbage, and would walk all the tests.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and gpu_problem():
        stop = pytest.fail if item.config.getoption("--require-gpu") else pytest.skip
        stop(f"needs a GPU. {gpu_problem()}")


@pytest.fixture(params=["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Each driver in turn, with the means to read, write and stall it."""
    device = {"host": HostDevice, "cuda": CudaDevice}[request.param]()
    yield device
    device.finish()


@pytest.fixture(scope="session")
def simulator(tmp_path_factory):
    """The environment of a program whose NVIDIA driver and CUPTI are simulated."""
    return simulated_cuda(tmp_path_factory.mktemp("simulator"))


def environment_for(request):
    if request.param == "simulated":
        return request.getfixturevalue("simulator")
    return {"GPUHEAP_DRIVER": request.param}


@pytest.fixture(params=["host", "simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def checked_driver(request):
    """The environment of a checked program, for each driver in turn."""
    return environment_for(request)


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def checked_cuda(request):
    """The same, for a program that calls CUDA itself."""
    return environment_for(request)


@pytest.fixture
def host():
    device = HostDevice()
    yield device
    device.finish()


@pytest.fixture
def heap(device) -> gpuheap.Heap:
    return device.heap()


@pytest.fixture
def shared_heap(device):
    """The heap of the calls on plain integers, on each driver in turn."""
    heap = gpuheap.heap(driver=device.name)
    _core.choose_default_driver(device.name)
    heap.trim()
    yield heap
    _core.choose_default_driver(None)
    heap.validate()


@pytest.fixture(params=["Python", "C"])
def calls(request, shared_heap):
    return gpuheap if request.param == "Python" else c_calls
