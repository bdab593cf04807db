"""Captures that a library begins on a stream which the heap has never been told of."""

import subprocess

import pytest

import gpuheap
from gpuheap import _core
from support import MiB
from support.captures import announced
from support.processes import eventually, output_of


def test_memory_changes_streams_only_after_an_announced_capture(device, heap):
    cupy = _core.LibraryHeap(heap, "cupy")
    captured, first, second = (device.driver.create_stream() for _ in range(3))
    with announced(device.driver, captured):
        device.begin_capture(captured)
    cupy.free(old := cupy.allocate(8 * MiB, first))
    assert cupy.allocate(8 * MiB, second) != old
    device.end_capture(captured)()
    eventually(lambda: heap.trim() or heap.stats().held_bytes == 8 * MiB)


def test_block_from_before_a_capture_stays_mapped_while_the_graph_lives(device, heap):
    cupy, captured = _core.LibraryHeap(heap, "cupy"), device.driver.create_stream()
    older = cupy.allocate(8 * MiB, 0)
    with announced(device.driver, captured):
        device.begin_capture(captured)
    destroy_graph = device.end_capture(captured)
    younger = cupy.allocate(16 * MiB, 0)
    for block in older, younger:
        cupy.free(block)
    heap.trim()
    assert heap.stats().held_bytes == 8 * MiB
    destroy_graph()
    eventually(lambda: heap.trim() or heap.stats().held_bytes == 0)


def test_capture_that_was_invalidated_leaves_nothing_behind(host):
    stream = host.driver.create_stream()
    with announced(host.driver, stream):
        host.begin_capture(stream)
    host.driver.fence_device()
    with pytest.raises(gpuheap.Error, match="invalidated"):
        host.end_capture(stream)
    assert not host.driver.may_be_capturing()


BESIDE_A_CAPTURE = """
    import ctypes
    from support.cuda_calls import cuda, made_by
    {before}
    import gpuheap
    from gpuheap import _core
    gpuheap.install()
    from cuda.bindings import driver
    torch = _core.LibraryHeap(gpuheap.heap(), "torch")
    cuda("cuCtxSetCurrent", made_by("cuDevicePrimaryCtxRetain", 0))()
    captured, first, second = (made_by("cuStreamCreate", 1) for _ in range(3))
    {begin}
    for stream in first, second:
        torch.free(torch.allocate(8 << 20, stream, lasting=True))
    print(driver.cuStreamEndCapture(captured)[0].name)
"""
THROUGH_BINDINGS = "driver.cuStreamBeginCapture(captured, driver.CUstreamCaptureMode(0))"
LOADS_DRIVER = "ctypes.CDLL('libcuda.so.1')"
LINKED = """
    int cuStreamBeginCapture_v2(void*, int);
    int begin(void* stream) { return cuStreamBeginCapture_v2(stream, 0); }
"""


@pytest.mark.parametrize(
    ("before", "begin"),
    [
        ("", THROUGH_BINDINGS),
        ("from cuda.bindings import driver; driver.cuDriverGetVersion()", THROUGH_BINDINGS),
        (LOADS_DRIVER, "cuda('cuStreamBeginCapture_v2', captured, 0)()"),
        ("begin = cuda('cuStreamBeginCapture_v2').func", "begin(ctypes.c_void_p(captured), 0)"),
        ("linked = ctypes.CDLL('{linked}')", "linked.begin(ctypes.c_void_p(captured))"),
    ],
    ids=[
        "bindings",
        "bindings that have found the calls",
        "later look-up",
        "earlier look-up",
        "linked library",
    ],
)
def test_capture_stays_valid_and_memory_changes_streams_after_it(
    checked_cuda, simulator, tmp_path, before, begin
):
    linked, driver = tmp_path / "linked.so", f"{simulator['LD_LIBRARY_PATH']}/libcuda.so.1"
    build = (
        "cc",
        "-Wl,--no-as-needed",
        "-shared",
        "-fPIC",
        "-Wl,-z,now,-z,relro",
        "-o",
        linked,
        driver,
        "-xc",
        "-",
    )
    subprocess.run(build, input=LINKED.encode(), check=True)
    program = BESIDE_A_CAPTURE.format(before=before.format(linked=linked), begin=begin)
    # Another thread records the fences, and the heap grows for as long as that one is late.
    program += """
    from support.processes import eventually
    addresses = []
    def last_ten_are_reused():
        cuda("cuCtxSynchronize")()
        addresses.append(torch.allocate(8 << 20, made_by("cuStreamCreate", 1), lasting=True))
        torch.free(addresses[-1])
        return set(addresses[-10:]) <= set(addresses[:-10])
    eventually(last_ten_are_reused)
    """
    assert output_of(program, **checked_cuda).split() == ["CUDA_SUCCESS"]


def test_capture_that_began_before_install_stays_valid(checked_cuda):
    before = """cuda("cuInit", 0)()
    cuda("cuCtxSetCurrent", made_by("cuDevicePrimaryCtxRetain", 0))()
    cuda("cuStreamBeginCapture_v2", early := made_by("cuStreamCreate", 1), 2)()"""
    program = BESIDE_A_CAPTURE.format(before=before, begin="captured = early")
    assert output_of(program, **checked_cuda) == "CUDA_SUCCESS"


@pytest.mark.parametrize("before", ["", LOADS_DRIVER], ids=["early", "late"])
def test_block_that_was_live_when_a_node_was_set_stays_with_its_library(checked_cuda, before):
    program = f"""
        import ctypes, gpuheap
        from gpuheap import _core
        {before}
        gpuheap.install()
        heap = gpuheap.heap()
        cupy = _core.LibraryHeap(heap, "cupy")
        older = cupy.allocate(16 << 20, 0)
        ctypes.CDLL("libcuda.so.1").cuGraphExecMemsetNodeSetParams(None, None, None, None)
        cupy.free(cupy.allocate(32 << 20, 0))
        cupy.free(older)
        _core.LibraryHeap(heap, "torch").empty_cache()
        heap.trim()
        print(heap.stats().held_bytes >> 20)
        cupy.empty_cache()
        print(heap.stats().held_bytes >> 20)
    """
    assert output_of(program, **checked_cuda).split() == ["16", "0"]


@pytest.mark.parametrize(
    "begin", [THROUGH_BINDINGS, "cuda('cuStreamBeginCapture_v2', captured, 0)()"]
)
def test_libraries_go_on_allocating_in_an_invalidated_capture(checked_cuda, begin):
    allocations = """
    driver.cuStreamSynchronize(captured)
    cupy = _core.LibraryHeap(gpuheap.heap(), "cupy")
    for library, lasting in [(cupy, False), (cupy, False), (torch, True)]:
        library.free(library.allocate(8 << 20, captured, lasting))
    """
    program = BESIDE_A_CAPTURE.format(before="", begin=begin + allocations)
    assert output_of(program, **checked_cuda) == "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED"
