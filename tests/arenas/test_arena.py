"""An arena as the host sees it: its place in the heap, its blocks as buffers, and wrong uses."""

import ctypes
import gc
import re

import numpy as np
import pytest

import gpuheap
from gpuheap import _core
from support import GiB, KiB, MiB
from support.devices import in_thread
from support.kernels import launcher
from support.processes import output_of


@pytest.fixture
def arena(heap):
    return heap.arena("8MiB")


def live(arena):
    return arena.blocks()["ptr"].tolist()


def test_arena_counts_in_the_limit_until_it_is_closed_or_collected(device):
    heap = device.heap(limit="64MiB")
    first, second = heap.arena("40MiB"), heap.arena("24MiB")
    assert heap.stats().held_bytes == 64 * MiB
    for too_much in heap.alloc, heap.arena, first.grow:
        with pytest.raises(gpuheap.OutOfMemoryError, match="limit"):
            too_much("2MiB")
    first.free(first.malloc(100))  # A full heap does not keep an arena from working.

    first.close()
    assert heap.stats().held_bytes == 24 * MiB
    del second
    assert heap.stats().held_bytes == 0


def test_arena_takes_memory_that_the_heap_has_idle(device):
    heap = device.heap(limit="64MiB")
    heap.alloc("60MiB").free()
    assert heap.arena("64MiB").malloc("60MiB")


def test_refused_growth_leaves_the_arena_as_it_was(device):
    heap = device.heap(limit="310MiB")
    arena = heap.arena("8MiB")
    ptr, before = arena.malloc(400), arena.stats()
    with pytest.raises(gpuheap.OutOfMemoryError):
        arena.grow("302MiB")  # The slabs would fit, but not their records as well.
    assert (arena.stats(), heap.stats().held_bytes) == (before, 8 * MiB)

    arena.grow("200MiB")
    assert live(arena) == [ptr]
    assert arena.malloc("200MiB")


def test_max_size_bounds_growth_and_lets_arenas_be_many(heap):
    arenas = [heap.arena(1, max_size="4MiB") for _ in range(100)]
    assert len({arena.malloc(MiB) for arena in arenas}) == 100
    arenas[0].grow(1)
    with pytest.raises(gpuheap.InvalidArgumentError, match=r"max_size is 4\.0 MiB"):
        arenas[0].grow(1)


@pytest.mark.parametrize(
    ("size", "max_size", "error", "message"),
    [
        (0, None, gpuheap.InvalidArgumentError, "0 bytes"),
        (-1, None, gpuheap.InvalidArgumentError, "negative"),
        ("plenty", None, gpuheap.InvalidArgumentError, "Cannot read"),
        (2**62, None, gpuheap.OutOfMemoryError, "does not fit"),
        (GiB, MiB, gpuheap.InvalidArgumentError, "less than the size"),
    ],
)
def test_wrong_sizes_are_refused(heap, size, max_size, error, message):
    with pytest.raises(error, match=message):
        heap.arena(size, max_size=max_size)
    assert heap.stats().held_bytes == 0


def test_malloc_on_the_host_says_when_nothing_fits(arena):
    assert arena.malloc(0) == 0
    with pytest.raises(gpuheap.OutOfMemoryError, match=r"no room for 8\.0 MiB"):
        arena.malloc("8MiB")


def test_host_copies_from_and_to_a_kernels_block(device, shared_heap):
    launch = launcher(device.name)
    with shared_heap.arena("8MiB") as arena:
        ptr = launch("allocate", arena, [400] * 78)[77]
        buffer = arena.buffer(ptr)
        assert (buffer.ptr, buffer.nbytes, buffer.download()[-1]) == (ptr, 400, 77)
        assert buffer.view("int32").shape == (100,)
        with pytest.raises(gpuheap.InvalidArgumentError):
            buffer.upload(bytes(401))

        buffer.upload(np.full(400, 5, np.uint8))
        gpuheap.memset(int(ptr), 6, 1)
        device.synchronize()
        assert launch("read_byte", arena, [ptr, ptr + 1]).tolist() == [6, 5]
        out = bytearray(3)
        gpuheap.memcpy_to_host(out, int(ptr), 3)
        assert list(out) == [6, 5, 5]


def test_thousands_of_objects_each_own_a_block(device, arena):
    class Owner:
        def __init__(self, ptr):
            self.ptr, self.cycle = ptr, self

        def __del__(self):
            arena.free(self.ptr)

    pointers = launcher(device.name)("allocate", arena, [400] * 4000).tolist()
    owners = [Owner(ptr) for ptr in pointers[:2000]]
    buffers = [arena.buffer(ptr, own=True) for ptr in pointers[2000:]]
    assert [buffer.download()[0] for buffer in buffers] == [at % 256 for at in range(2000, 4000)]

    del owners[1:], buffers[1:]
    gc.collect()
    assert live(arena) == sorted([pointers[0], pointers[2000]])
    arena.check()


def test_buffer_that_does_not_own_its_block_leaves_it_live(arena):
    ptr = arena.malloc(100)
    arena.buffer(ptr).free()
    assert live(arena) == [ptr]


def test_view_keeps_a_freed_block_from_reuse(arena):
    ptr = arena.malloc(100)
    buffer = arena.buffer(ptr)
    view = buffer.view()
    arena.free(ptr)

    assert buffer.freed
    assert live(arena) == [ptr]
    with pytest.raises(gpuheap.InvalidArgumentError, match="No live block"):
        arena.free(ptr)
    with pytest.raises(gpuheap.InvalidArgumentError, match="buffers or views"):
        arena.reset()
    del view
    assert live(arena) == []


def test_view_stays_readable_when_a_kernel_frees_its_block_and_the_arena_goes(device, heap):
    arena = heap.arena("8MiB")
    ptr = arena.malloc(MiB)
    buffer = arena.buffer(ptr)
    buffer.fill(7)
    view = buffer.view()
    launcher(device.name)("release", arena, [ptr])
    arena.trim()
    arena.close()

    assert buffer.freed
    assert device.read(ptr, MiB) == b"\7" * MiB
    del view
    assert heap.stats().held_bytes == 0


def test_trim_keeps_the_memory_of_a_view_whose_address_has_a_smaller_block_now(device, heap):
    arena = heap.arena("8MiB")
    ptr = arena.malloc(6 * MiB)
    view = arena.buffer(ptr).view()
    launcher(device.name)("release", arena, [ptr])
    above = arena.malloc(6 * MiB - 128 * KiB)
    assert arena.malloc(128 * KiB) == ptr
    assert arena.buffer(ptr).nbytes == 128 * KiB
    arena.free(above)

    assert arena.trim() == 0
    del view
    assert arena.trim() == 4 * MiB


@pytest.mark.parametrize("ending", ["closed", "collected"])
@pytest.mark.parametrize("asking", ["trim", "pressure"])
def test_heap_gets_back_an_arena_that_went_in_a_streams_function(device, ending, asking):
    gc.collect()  # Or the arena of an earlier test could go under pressure, and take ours along.
    heap = device.heap(limit="64MiB")
    arenas, stream = [heap.arena("64MiB")], heap.stream()
    stream.call(arenas[0].close if ending == "closed" else arenas.clear)
    stream.synchronize()
    if asking == "pressure":
        heap.alloc("32MiB").free()
    heap.trim()
    assert heap.stats().held_bytes == 0


def test_heap_gets_back_an_arena_that_went_during_a_capture(device, heap, arena):
    stream = heap.stream()
    device.begin_capture(stream)
    arena.close()
    device.end_capture(stream)()
    heap.trim()
    assert heap.stats().held_bytes == 0


def test_free_waits_for_the_work_that_uses_the_block(device, heap, arena):
    stream, ptr = heap.stream(), arena.malloc(100)
    order = []
    latch = device.latch(stream)
    stream.call(lambda: order.append("used"))
    freeing = in_thread(lambda: (arena.free(ptr), order.append("freed")))
    with pytest.raises(TimeoutError):
        freeing.result(timeout=0.05)
    latch.release()
    freeing.result()
    assert order == ["used", "freed"]


def test_free_in_a_streams_function_is_carried_out_later(heap, arena):
    stream, ptr = heap.stream(), arena.malloc(100)
    stream.call(lambda: arena.free(ptr))
    stream.call(arena.stats)
    with pytest.raises(gpuheap.Error, match="stream's function"):
        stream.synchronize()
    assert live(arena) == []


def test_free_leaves_a_capture_intact(device, heap, arena):
    stream, owned = heap.stream(), arena.buffer(arena.malloc(100), own=True)
    device.begin_capture(stream)
    del owned
    device.end_capture(stream)()
    assert live(arena) == []


def test_free_from_a_pressure_callback_during_growth(device):
    heap = device.heap(limit="18MiB")
    arena, ballast = heap.arena("8MiB"), heap.alloc("8MiB")
    ptr = arena.malloc(100)
    heap.on_pressure(lambda nbytes: (arena.free(ptr), ballast.free()))
    arena.grow("8MiB")
    assert live(arena) == []
    arena.validate()


def test_threads_share_an_arena(arena):
    def work(number):
        for _ in range(50):
            with arena.buffer(arena.malloc(10 + number), own=True) as buffer:
                buffer.fill(number)
                assert buffer.download().tolist() == [number] * (10 + number)

    for future in [in_thread(lambda number=number: work(number)) for number in range(4)]:
        future.result()
    assert arena.stats() == (0, 0, 8 * MiB, 0, 0, 0)


def test_wrong_pointers_are_refused_and_nothing_is_freed(heap, arena):
    other, block = heap.arena("2MiB"), heap.alloc(100)
    ptr, freed = arena.malloc(400), arena.malloc(400)
    arena.free(freed)
    for wrong, message in [
        (freed, "No live block"),
        (ptr + 16, "No live block"),
        (ptr + GiB, "No live block"),
        (other.malloc(400), f"another arena, {re.escape(repr(other))}"),
        (block.ptr, "no open arena"),
        (-1, "A pointer is an integer"),
        (float(ptr), "A pointer is an integer"),
        (str(ptr), "A pointer is an integer"),
        (None, "A pointer is an integer"),
    ]:
        for call in arena.buffer, arena.free, lambda wrong: arena.free([ptr, wrong]):
            with pytest.raises(gpuheap.InvalidArgumentError, match=message):
                call(wrong)
    with pytest.raises(gpuheap.InvalidArgumentError, match="named 2 times"):
        arena.free([ptr, ptr])
    assert arena.stats() == (400, 1, 8 * MiB, 0, 0, 0)


def test_pointer_of_another_device_is_refused():
    program = """
        import gpuheap
        first, second = (gpuheap.heap(device).arena("2MiB") for device in (0, 1))
        ptr = second.malloc(400)
        print(second.buffer(ptr).device)
        try:
            first.buffer(ptr)
        except gpuheap.InvalidArgumentError as error:
            print(error)
    """
    printed = output_of(program, GPUHEAP_DRIVER="host", GPUHEAP_HOST_DEVICES="2")
    assert re.fullmatch(r"1\n.* another arena, <.* host:1, .*>, not to <.* host:0, .*", printed)


@pytest.mark.parametrize("closing", ["arena", "heap"])
def test_closed_arena_refuses_all_but_free(heap, arena, closing):
    ptr = arena.malloc(100)
    owned = arena.buffer(ptr, own=True)
    {"arena": arena, "heap": heap}[closing].close()

    assert arena.closed
    assert owned.freed
    for call in arena.stats, arena.reset, lambda: arena.handle, lambda: arena.buffer(ptr):
        with pytest.raises(gpuheap.InvalidArgumentError, match="closed"):
            call()
    arena.free(ptr)
    arena.close()


def test_validate_notices_a_damaged_record(host):
    arena = host.heap().arena("2MiB")
    arena.malloc(100 * KiB)
    ctypes.memset(arena.handle - _core.GROUP_RECORD_BYTES, 0, 8)
    with pytest.raises(gpuheap.Error, match="damaged: it has room, but is in no list"):
        arena.validate()


def test_block_is_freed_without_a_word_as_python_exits():
    program = """
        import gpuheap
        class Owner:
            def __del__(self):
                self.arena.free(self.ptr)
                print("freed")
        owner = Owner()
        owner.arena = gpuheap.heap().arena("2MiB")
        owner.ptr = owner.arena.malloc(100)
    """
    assert output_of(program, GPUHEAP_DRIVER="host") == "freed"


def test_forked_child_and_exit_leave_the_arena_alone():
    program = """
        import os, sys, gpuheap
        arena = gpuheap.heap().arena("2MiB")
        owned, ptr = arena.buffer(arena.malloc(100), own=True), arena.malloc(100)
        if os.fork() == 0:
            del owned
            arena.free(ptr)
            sys.exit(not arena.closed)
        print(os.wait()[1], arena.stats().live_blocks)
    """
    assert output_of(program, GPUHEAP_DRIVER="host", PYTHONWARNINGS="ignore") == "0 2"
