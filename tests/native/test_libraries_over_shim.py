from importlib.util import find_spec

import pytest

from support.devices import in_thread
from support.programs import on_heap, run, run_plain

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("options", [(), ("--no-stitch",)])
def test_legacy_handle_of_a_cupy_array_reaches_that_array(options):
    assert on_heap("through_the_shim.legacy_ipc_handle", options=options) == [[10], [21], [30]]


def test_capture_by_native_code_survives_and_keeps_its_memory():
    plain = in_thread(lambda: run_plain("through_the_shim.native_capture_beside_libraries"))
    assert on_heap("through_the_shim.native_capture_beside_libraries") == plain.result().result


def test_jax_is_in_the_statistics_and_under_the_limit():
    assert on_heap("through_the_shim.jax_arrays", options=["--limit", "1GiB"]) == [64, True, 1]


def test_pool_that_a_cupy_program_makes_is_on_the_heap():
    assert on_heap("through_the_shim.cupys_own_pool_and_cufft") == [32, 100_003]


def test_pytorch_without_a_compiler_is_on_the_heap(tmp_path):
    finished = run("through_the_shim.pytorch_statistics", CXX="none", GPUHEAP_CACHE=str(tmp_path))
    assert finished.result == [64, 64, 1]
    assert "takes its memory from the heap" in finished.summary["notes"][0]


def test_pytorch_on_cudas_pools_is_on_the_heap():
    backend = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    assert on_heap("through_the_shim.pytorch_statistics", **backend) == [64, 64, 1]


@pytest.mark.skipif(find_spec("rmm") is None, reason="needs RMM")
def test_job_on_rmm_gives_the_same_results():
    plain = in_thread(lambda: run_plain("through_the_shim.rmm_job"))
    finished = run("through_the_shim.rmm_job")
    assert finished.result == plain.result().result
    assert finished.summary["libraries"]["cuda"]["allocations"] > 100
