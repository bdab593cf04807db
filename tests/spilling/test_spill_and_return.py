"""A heap that is too small spills, stays within its bounds, and comes back."""

import ctypes
import itertools
import tempfile
import threading

import pytest

import gpuheap
from gpuheap import _core
from support import MiB
from support.devices import in_thread
from support.moving import content, filled, is_intact, pattern, scattered
from support.processes import eventually


def spilled(heap, buffer):
    return _core.spilled_bytes_of(heap, buffer.ptr)


def use(*buffers, passes=1, times=1):
    for _ in range(times):
        _core.note_work([each.ptr for each in buffers], passes)


def test_without_the_option_nothing_spills(device):
    heap = device.heap(limit=16 * MiB)
    kept = heap.alloc(12 * MiB)
    with pytest.raises(gpuheap.OutOfMemoryError):
        heap.alloc(12 * MiB)
    assert (heap.stats().peak_host_bytes, kept.nbytes) == (0, 12 * MiB)


def test_every_kind_of_block_keeps_its_content_on_the_way_out_and_back(device):
    heap = device.heap(limit=18 * MiB, spill=64 * MiB)
    buffers = scattered(heap)
    spike = filled(heap, 16 * MiB, 9)
    stats = heap.stats()
    assert stats.host_bytes == stats.spilled_bytes == 16 * MiB
    assert spilled(heap, spike) == 0
    assert is_intact(buffers | {9: spike})
    spike.free()
    eventually(lambda: heap.stats().host_bytes == _core.spare_host_bytes() == 0)
    assert is_intact(buffers)
    assert heap.stats().peak_held_bytes == 18 * MiB
    assert heap.stats().spill_seconds > 0


def test_block_may_be_larger_than_the_limit(device):
    heap = device.heap(limit=8 * MiB, spill=32 * MiB)
    buffers = {1: filled(heap, 30 * MiB, 1)}
    assert (heap.stats().held_bytes, heap.stats().host_bytes) == (8 * MiB, 22 * MiB)
    assert is_intact(buffers)
    buffers.pop(1).free()
    eventually(lambda: heap.stats().host_bytes == 0)


def test_small_blocks_and_arenas_spill_too(device):
    heap = device.heap(limit=4 * MiB, spill=16 * MiB)
    buffers = {seed: filled(heap, 50_000, seed) for seed in range(120)}
    with heap.arena("4MiB"):
        assert heap.stats().host_bytes >= 6 * MiB
        assert is_intact(buffers)


def test_past_the_size_the_usual_error_comes_and_nothing_has_moved(device):
    heap = device.heap(limit=16 * MiB, spill=8 * MiB)
    buffers = {seed: filled(heap, 4 * MiB, seed) for seed in range(4)}
    with pytest.raises(gpuheap.OutOfMemoryError):
        heap.alloc(12 * MiB)
    assert heap.stats().moved_bytes == 0
    buffers |= {seed: filled(heap, 4 * MiB, seed) for seed in (4, 5)}
    with pytest.raises(gpuheap.OutOfMemoryError):
        heap.alloc(2 * MiB)
    buffers.pop(0).free()
    buffers[6] = filled(heap, 4 * MiB, 6)
    assert is_intact(buffers)
    assert heap.stats().peak_host_bytes == 8 * MiB


def test_spare_host_pages_count_against_the_size(gpu_like_host):
    heap = gpu_like_host.heap(limit=16 * MiB, spill=16 * MiB)
    first, second = heap.alloc(16 * MiB), heap.alloc(16 * MiB)
    first.free()
    second.free()
    heap.trim()
    larger_than_the_limit = heap.alloc(32 * MiB)
    assert spilled(heap, larger_than_the_limit) + _core.spare_host_bytes() == 16 * MiB


def test_it_takes_no_more_than_the_machine_has(gpu_like_host, machine):
    heap = gpu_like_host.heap(limit=16 * MiB, spill=1 << 40)
    machine("proc/meminfo", "MemAvailable: 102400 kB\n")
    buffers = {1: filled(heap, 16 * MiB, 1), 2: filled(heap, 16 * MiB, 2)}
    with pytest.raises(gpuheap.OutOfMemoryError):
        heap.alloc(64 * MiB)
    assert is_intact(buffers)


def test_garbage_is_collected_before_the_first_spill(device):
    heap = device.heap(limit=16 * MiB, spill=16 * MiB)
    cache = [heap.alloc(12 * MiB)]
    heap.on_pressure(lambda _: cache.clear())
    heap.alloc(12 * MiB)
    assert heap.stats().peak_host_bytes == 0


def test_what_is_used_least_leaves_first(host):
    heap = host.heap(limit=26 * MiB, spill=64 * MiB)
    _core.stop_spill_clock(heap)  # After a second without a shortage, uses are no longer counted.
    weights, state, scratch = (heap.alloc(8 * MiB) for _ in range(3))
    first_spill = heap.alloc(4 * MiB)
    first_spill.free()
    for _ in range(4):
        use(weights, passes=8, times=2)
        use(scratch, times=5)
        use(state)
    spike = heap.alloc(10 * MiB)
    assert [spilled(heap, each) for each in (weights, state, scratch, spike)] == [0, 8 * MiB, 0, 0]


def test_operand_of_a_matrix_product_comes_back_first_and_a_streamed_one_stays(device):
    heap = device.heap(limit=16 * MiB, spill=64 * MiB)
    buffers = {seed: filled(heap, 8 * MiB, seed) for seed in range(3)}
    use(buffers[0])
    assert spilled(heap, buffers[0]) == 8 * MiB
    use(buffers[0], buffers[2], passes=8)
    assert [spilled(heap, each) for each in buffers.values()] == [0, 8 * MiB, 0]
    assert is_intact(buffers)


@pytest.mark.parametrize(("passes", "left_on_host"), [(3, 8 * MiB), (4, 0)])
def test_operand_comes_back_only_if_its_passes_outweigh_a_round_trip(host, passes, left_on_host):
    heap = host.heap(limit=16 * MiB, spill=64 * MiB)
    _core.stop_spill_clock(heap)
    state = heap.alloc(8 * MiB)
    heap.alloc(16 * MiB).free()
    heap.trim()
    use(state, passes=passes)
    assert spilled(heap, state) == left_on_host


def test_new_block_does_not_get_the_host_pages_of_a_freed_one(device):
    heap = device.heap(limit=16 * MiB, spill=64 * MiB)
    old, new = heap.alloc(16 * MiB), heap.alloc(16 * MiB)
    new.free()
    old.free()
    assert spilled(heap, heap.alloc(16 * MiB)) == 0


def test_during_a_capture_new_pages_are_made_on_the_host(gpu_like_host):
    heap = gpu_like_host.heap(limit=16 * MiB, spill=64 * MiB)
    buffers, stream = {1: filled(heap, 16 * MiB, 1)}, heap.stream()
    gpu_like_host.begin_capture(stream)
    captured = heap.alloc(8 * MiB, stream=stream)
    gpu_like_host.end_capture(stream)()
    assert (spilled(heap, captured), heap.stats().moved_bytes) == (8 * MiB, 0)
    assert is_intact(buffers)


def test_stitched_temporary_of_a_graph_stays_mapped_when_a_page_of_it_moves(gpu_like_host):
    heap = gpu_like_host.heap(limit=16 * MiB, spill=64 * MiB)
    stream = heap.stream()
    blocks = [heap.alloc(size * MiB) for size in (3, 5, 2, 4, 2)]
    del blocks[1::2]
    gpu_like_host.synchronize()
    gpu_like_host.begin_capture(stream)
    with heap.alloc(9 * MiB, stream=stream) as temporary:
        address = temporary.ptr
    destroy_graph = gpu_like_host.end_capture(stream)
    assert heap.stats().stitched_allocations == 1
    blocks.append(heap.alloc(8 * MiB))
    assert spilled(heap, blocks[0]) == 3 * MiB  # It shares a page with the temporary.
    with tempfile.TemporaryFile(buffering=0) as file:  # The kernel refuses what is not mapped.
        assert file.write((ctypes.c_char * (9 * MiB)).from_address(address)) == 9 * MiB
    destroy_graph()


def test_work_that_waits_for_the_allocating_thread_causes_no_hang(gpu_like_host):
    heap = gpu_like_host.heap(limit=16 * MiB, spill=64 * MiB)
    buffers = {1: filled(heap, 16 * MiB, 1)}
    latch = gpu_like_host.latch(heap.stream())
    late = heap.alloc(8 * MiB)
    latch.release()
    assert spilled(heap, late) == 8 * MiB
    assert is_intact(buffers)
    buffers[1].free()
    eventually(lambda: heap.stats().host_bytes == 0)


def test_pause_and_resume_leave_spilled_pages_where_they_are(device):
    heap = device.heap(limit=16 * MiB, spill=64 * MiB)
    buffers = {seed: filled(heap, 8 * MiB, seed) for seed in range(3)}
    heap.pause()
    assert (heap.stats().held_bytes, heap.stats().host_bytes) == (0, 24 * MiB)
    heap.resume()
    assert (heap.stats().held_bytes, heap.stats().spilled_bytes) == (16 * MiB, 8 * MiB)
    assert is_intact(buffers)


def test_resume_spills_what_has_no_room(device):
    heap = device.heap(limit=16 * MiB, spill=64 * MiB)
    with gpuheap.tagged("first"):
        buffers = {0: filled(heap, 12 * MiB, 0)}
    heap.pause("first")
    other = heap.alloc(12 * MiB)
    heap.resume("first")
    assert spilled(heap, buffers[0]) == 8 * MiB
    other.free()
    eventually(lambda: heap.stats().host_bytes == 0)
    assert is_intact(buffers)


def test_threads_queue_work_while_pages_move(device):
    heap = device.heap(limit=16 * MiB, spill=64 * MiB)
    done, rounds = threading.Event(), threading.Semaphore(0)

    def rewrite(buffer):
        for seed in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            buffer.upload(pattern(buffer.nbytes, seed))
            assert (content(buffer) == pattern(buffer.nbytes, seed)).all()
            rounds.release()

    busy, rival = [heap.alloc(2 * MiB) for _ in range(3)], heap.alloc(16 * MiB)
    writers = [in_thread(lambda each=each: rewrite(each)) for each in busy]
    try:
        for _ in range(10):
            assert rounds.acquire(timeout=30)
            use(*busy, passes=8)
            use(rival, passes=8)
    finally:
        done.set()
    assert [writer.result() for writer in writers] == [None] * 3
    assert heap.stats().moved_bytes >= 10 * 24 * MiB


@pytest.mark.parametrize("step", ["spill", "trade", "grow on the host"])
def test_nothing_is_lost_whichever_driver_call_fails(gpu_like_host, step):
    driver = gpu_like_host.driver
    for nth in itertools.count(1):
        with gpu_like_host.heap(limit=18 * MiB, spill=64 * MiB) as heap:
            buffers = scattered(heap)
            if step == "trade":
                buffers[7] = filled(heap, 12 * MiB, 7)
            driver.fail_call(nth)
            try:
                if step == "trade":
                    use(buffers[1], buffers[4], passes=8)
                else:
                    heap.alloc(6 * MiB if step == "spill" else 20 * MiB)
            except gpuheap.Error as error:
                assert "on request" in str(error)  # noqa: PT017
            was_reached = driver.fail_call(0) == 0
            heap.validate()
            assert is_intact(buffers)
        if not was_reached:
            break
    assert nth > 20
    eventually(lambda: _core.spare_host_bytes() == 0)
