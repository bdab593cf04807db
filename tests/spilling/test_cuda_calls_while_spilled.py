"""The program's own calls to CUDA meet spilled memory, behind the shim."""

import pytest

from support.processes import python

PRELUDE = """
    import ctypes, sys, gpuheap
    gpuheap.install(limit="32MiB", spill="1GiB")
    from gpuheap import _core
    from support.cuda_calls import capture, copy_of_rows, cuda, made_by
    from support.launches import CudaLaunches
    MiB, heap, launches = 1 << 20, gpuheap.heap(), CudaLaunches()
    stream = heap.stream()

    def malloc(nbytes):
        return made_by("cuMemAlloc_v2", nbytes)

    def read(address, nbytes=1):
        cuda("cuCtxSynchronize")()
        out = ctypes.create_string_buffer(nbytes)
        cuda("cuMemcpyDtoH_v2", out, address, nbytes)()
        return out.raw

    def spilled(address):
        return _core.spilled_bytes_of(heap, address) // MiB
"""


# There is no limit, and another allocation leaves the heap 64 MiB of the card.
CARD_IS_TAKEN = (
    PRELUDE.replace('limit="32MiB", ', "")
    + """
    from cuda.bindings import driver
    kind = driver.CUmemAllocationProp()
    kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    kind.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    free = made_by("cuMemGetInfo_v2", ctypes.byref(ctypes.c_size_t()))
    made_by("cuMemCreate", free - 64 * MiB, kind.getPtr(), 0)
"""
)


def said_by(program, driver, prelude=PRELUDE):
    result = python(prelude + program, **driver)
    assert result.returncode == 0, result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr  # It says that it spills.
    return result.stdout.split()


def test_kernels_and_graphs_work_on_spilled_memory(checked_cuda):
    program = """
    old = malloc(24 * MiB)
    graph = capture(stream.handle, launches.write(old, 0, 1, stream, value=9))
    ready = made_by("cuGraphInstantiateWithFlags", graph, 0)
    new = malloc(32 * MiB)
    cuda("cuGraphLaunch", ready, stream.handle)()
    launches.write(old, 1, 1, stream, value=7)()
    print(spilled(old), *read(old, 3))
    """
    assert said_by(program, checked_cuda) == ["24", "9", "7", "0"]


def test_every_kind_of_copy_works_across_device_and_host_pages(checked_cuda):
    program = """
    size = 24 * MiB
    half, whole, other = malloc(size), malloc(size), malloc(size)
    assert [spilled(each) for each in (half, whole, other)] == [24, 16, 0]
    text = bytes(range(251)) * (size // 251) + bytes(size % 251)
    for one, two in (half, whole), (whole, other), (other, half), (whole, half):
        for call in "cuMemcpy", "cuMemcpyDtoD_v2":
            cuda("cuMemsetD8_v2", two, 0, size)()
            cuda("cuMemcpyHtoD_v2", one, text, size)()
            cuda(call, two, one, size)()
            assert read(two, size) == text, call
        out = ctypes.create_string_buffer(size)
        cuda("cuMemcpy", out, two, size)()
        assert out.raw == text
        cuda("cuMemcpy", two, b"small", 5)()
        cuda("cuMemcpy", out, two, 6)()
        assert out.raw[:6] == b"small\\x05"
        rows = dict(srcPitch=MiB, dstPitch=MiB, WidthInBytes=5, Height=24)
        cuda("cuMemcpy2D_v2", copy_of_rows("2D", one, two, **rows))()
        assert read(one, 5) == b"small"
    print("same")
    """
    assert said_by(program, checked_cuda) == ["same"]


def test_spilled_memory_is_still_the_devices_when_asked(checked_cuda):
    program = """
    old, new = malloc(24 * MiB), malloc(32 * MiB)
    kind, memory_type = ctypes.c_int(), ctypes.c_int(2)
    answers = ctypes.c_void_p(ctypes.addressof(kind))
    cuda("cuPointerGetAttributes", 1, ctypes.byref(memory_type), ctypes.byref(answers), old)()
    print(spilled(old), kind.value)
    """
    assert said_by(program, checked_cuda) == ["24", "2"]


def test_kernel_with_much_shared_memory_gets_its_operand_back(checked_cuda):
    program = """
    old, new = malloc(8 * MiB), malloc(32 * MiB)
    launch = launches.write(old, 0, 1, stream)
    launch()
    print(spilled(old))
    arguments = list(launch.args)
    arguments[1], arguments[7] = ctypes.c_uint64(4), ctypes.c_uint64(32 << 10)  # Grid, and bytes.
    launch.func(*arguments)
    print(spilled(old), spilled(new))
    """
    assert said_by(program, checked_cuda) == ["8", "0", "8"]


def test_slow_launch_of_an_optimizer_does_not_fetch_its_state(simulator):
    program = """
    _core.stop_spill_clock(heap)
    state, spike = malloc(24 * MiB), malloc(32 * MiB)
    cuda("cuMemFree_v2", spike)()
    for _ in range(3):
        launches.compare_lists([state], [state], stream)()
        stream.synchronize()
    print(spilled(state))
    """
    assert said_by(program, simulator | {"SIMULATED_SLOW_LISTS": "1"}) == ["24"]


def test_block_returns_for_a_network_card_and_then_stays(checked_cuda):
    program = """
    shared, other = malloc(8 * MiB), malloc(32 * MiB)
    print(spilled(shared))
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuMemGetHandleForAddressRange(None, ctypes.c_uint64(shared), 0, 0, 0)
    third = malloc(24 * MiB)
    print(spilled(shared), spilled(other))
    """
    assert said_by(program, checked_cuda) == ["8", "0", "32"]


def test_block_returns_for_its_ipc_handle_and_then_stays(checked_cuda):
    program = """
    shared, other = malloc(8 * MiB), malloc(32 * MiB)
    print(spilled(shared))
    cuda("cuIpcGetMemHandle", ctypes.create_string_buffer(64), shared)()
    third = malloc(24 * MiB)
    print(spilled(shared), spilled(other))
    """
    assert said_by(program, checked_cuda) == ["8", "0", "32"]


def test_reset_of_the_device_gives_back_the_host_memory(simulator):
    program = """
    old, new = malloc(24 * MiB), malloc(32 * MiB)
    print(spilled(old))
    del stream
    cuda("cuDevicePrimaryCtxReset_v2", 0)()
    print(heap.stats().host_bytes, _core.spare_host_bytes())
    """
    assert said_by(program, simulator) == ["24", "0", "0"]


def test_job_that_fits_the_card_needs_no_spill_size_for_the_drivers_room(simulator):
    program = """
    gpuheap.install(spill="2MiB")
    print(spilled(malloc(80 * MiB)))
    """
    result = python(CARD_IS_TAKEN + program, **simulator)
    assert (result.stdout, result.stderr) == ("0\n", "")


@pytest.mark.parametrize("launch", ["write", "cuda('cuGraphLaunch', ready, stream.handle)"])
def test_launch_gets_the_room_that_the_driver_needs_for_it(simulator, launch):
    program = f"""
    old = malloc(32 * MiB)
    write = launches.write(old, 0, 1, stream, value=9)
    ready = made_by("cuGraphInstantiateWithFlags", capture(stream.handle, write), 0)
    ctypes.CDLL("libcuda.so.1").simulatedNeedAtLaunch(ctypes.c_size_t(300 * MiB))
    {launch}()
    print(heap.stats().peak_host_bytes > 0, *read(old))
    """
    assert said_by(program, simulator, CARD_IS_TAKEN) == ["True", "9"]


def test_driver_gets_room_for_what_it_allocates_itself(checked_cuda):
    program = """
    from cuda.bindings import driver
    old = malloc(32 * MiB)
    kind = driver.CUmemAllocationProp()
    kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    kind.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    made_by("cuMemCreate", 8 * MiB, kind.getPtr(), 0)
    print(spilled(old))
    """
    assert said_by(program, checked_cuda) == ["8"]


@pytest.mark.parametrize("taken", ["free", "free // 2"])
def test_program_that_takes_all_that_is_free_does_not_spill(checked_cuda, taken):
    program = f"""
    old = malloc(5 * MiB)
    free = made_by("cuMemGetInfo_v2", ctypes.byref(ctypes.c_size_t()))
    malloc({taken})
    print(heap.stats().peak_host_bytes)
    """
    result = python(PRELUDE + program, **checked_cuda)
    assert (result.stdout, result.stderr) == ("0\n", "")
