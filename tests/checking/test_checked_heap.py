"""Under the checker a heap keeps its promises, and a correct program its results."""

import pytest

from support.checking import check_source

MODES = ["", "--precise", "--guard", "--guard-before"]
START = """
import ctypes, gc, os, threading, numpy, gpuheap
from support import compiled_kernels
from support.devices import CudaDevice, HostDevice, Latch
compiled_kernels.share_between_programs()
device = (HostDevice if os.environ["GPUHEAP_DRIVER"] == "host" else CudaDevice)()
MiB = 1 << 20
def pass_the_quarantine(heap):
    for _ in range(3):
        heap.alloc((300 if device.name == "host" else 32) * MiB).fill(0)
        gpuheap.verify()
def is_poison(block):
    return bytes(device.read(block.ptr, block.nbytes)) == b"\\xfb\\x7f" * (block.nbytes // 2)
"""


@pytest.fixture
def run(checked_driver):
    def run(source, *options, status=0):
        margin = "\n" + " " * 8
        checked = check_source(
            START.replace("\n", margin) + source, *filter(None, options), **checked_driver
        )
        assert checked.returncode == status, checked.stderr
        return checked

    return run


@pytest.mark.parametrize("mode", MODES)
def test_statistics_count_what_the_program_asked_for(run, mode):
    checked = run(
        """
        heap = gpuheap.Heap()
        blocks = [heap.alloc(size, align=align) for size, align in [(1, 256), (5000, 4096)]]
        assert blocks[1].ptr % 4096 == 0
        heap.alloc(3 * MiB + 1).fill(0)
        stats = heap.stats()
        print(stats.live_bytes, stats.live_blocks, stats.peak_live_bytes)
        heap.validate()
        del blocks
        heap.trim()
        print(heap.stats().held_bytes)
        """,
        mode,
    )
    assert checked.stdout.split() == ["5001", "2", str(5001 + (3 << 20) + 1), "0"]
    assert (checked.kinds, checked.result["checked_blocks"]) == ([], 3)


def test_new_and_reused_blocks_read_as_nan_in_every_float_type(run):
    checked = run("""
        heap = gpuheap.Heap(limit="64MiB")
        for turn in range(40):
            block = heap.alloc(5 * MiB + 8 * turn)  # gpuheap: ignore[uninitialized]
            raw = device.read(block.ptr, block.nbytes)
            assert all(numpy.isnan(numpy.frombuffer(raw, f)).all() for f in ("f2", "f4", "f8"))
            block.fill(turn)
    """)
    assert checked.result["complete"]


def test_small_block_that_is_lent_again_begins_a_new_life(run):
    checked = run(
        """
        heap = gpuheap.Heap()
        blocks = [heap.alloc(8192) for _ in range(3)]
        used = {block.ptr for block in blocks}
        for block in blocks:
            block.fill(1)
            block.free()
        pass_the_quarantine(heap)
        again = heap.alloc(8192)
        print(again.ptr in used, is_poison(again), heap.stats().live_bytes)
        again.download()
        assert heap.alloc(8192, align=65536).ptr % 65536 == 0
        heap.validate()
        again.free()
        heap.trim()
        print(heap.stats().held_bytes)
        """,
        status=1,
    )
    assert checked.stdout.split() == ["True", "True", "8192", "0"]
    assert set(checked.kinds) == {"uninitialized"}
    assert "again = heap.alloc(8192)" in checked.stderr


def test_long_overrun_leaves_no_trace_in_blocks_that_wait_to_be_lent_again(run):
    checked = run(
        """
        heap = gpuheap.Heap()
        first, *others = (heap.alloc(8192) for _ in range(4))
        reach = others[-1].ptr + 8192 - first.ptr
        assert 4 * 8192 < reach < 5 * 8192
        for block in others:
            block.fill(1)
            block.free()
        pass_the_quarantine(heap)
        device.fill_at(first.ptr, reach, 0)
        first.free()
        gpuheap.verify()
        print(*map(is_poison, [heap.alloc(8192) for _ in range(3)]))
        """,
        "--suppress=uninitialized",
        status=1,
    )
    assert checked.stdout.split() == ["True"] * 3


@pytest.mark.parametrize("mode", MODES)
def test_quarantine_yields_before_an_allocation_fails(run, mode):
    checked = run(
        """
        heap = gpuheap.Heap(limit="32MiB")
        for size in [20 * MiB, 24 * MiB, 10 * MiB, 26 * MiB]:
            heap.alloc(size).fill(1)
        cycle = [heap.alloc(20 * MiB)]
        cycle[0].fill(1)
        cycle.append(cycle)
        del cycle
        heap.alloc(32 * MiB).fill(1)  # No room for red zones.
        heap.validate()
        """,
        mode,
    )
    assert (checked.kinds, checked.result["checked_blocks"]) == ([], 5)
    assert checked.result["unchecked"][0].startswith("1 block went unchecked")
    assert "No errors in what was checked" in checked.stderr


@pytest.mark.parametrize(("limit", "stitched"), [(None, 0), ("1600MiB", 1)])
def test_heap_grows_a_little_before_it_stitches(run, limit, stitched):
    checked = run(f"""
        heap = gpuheap.Heap(limit={limit!r})
        blocks = [heap.alloc(64 * MiB) for _ in range(24)]  # gpuheap: ignore[unused]
        del blocks[::2]
        gpuheap.verify()
        heap.alloc(100 * MiB).fill(1)
        print(heap.stats().stitched_allocations)
        heap.validate()
    """)
    assert (int(checked.stdout), checked.result["complete"]) == (stitched, True)


def test_at_the_limit_a_stalled_stream_still_reuses_its_own_memory(run):
    checked = run("""
        heap = gpuheap.Heap(limit="32MiB")
        stream = heap.stream()
        first = heap.alloc(20 * MiB, stream=stream)
        latch = device.latch(stream)
        first.fill(1)
        first.free()
        second = heap.alloc(20 * MiB, stream=stream)
        second.fill(2)
        latch.release()
        assert (second.download() == 2).all() and not latch.timed_out
        heap.validate()
    """)
    assert checked.kinds == []


def test_block_that_another_stream_still_reads_is_not_poisoned(run):
    checked = run("""
        heap = gpuheap.heap()
        own, other = heap.stream(), heap.stream()
        block, copy = heap.alloc(MiB, stream=own), heap.alloc(MiB, stream=other)
        block.fill(7)
        own.synchronize()
        latch = device.latch(other)
        device.copy(copy.ptr, block.ptr, MiB, other)
        block.used_on(other)
        block.free()
        for _ in range(100):
            heap.alloc(4096, stream=own).fill(0)
        own.synchronize()
        latch.release()
        assert (copy.download() == 7).all() and not latch.timed_out
    """)
    assert (checked.findings, checked.result["complete"]) == ([], True)


@pytest.mark.parametrize(("waits", "kinds"), [(True, []), (False, ["stream-race"])])
def test_use_is_covered_by_a_declared_stream_that_waits_for_it(run, waits, kinds):
    checked = run(
        f"""
        heap = gpuheap.heap()
        own, user, declared = heap.stream(), heap.stream(), heap.stream()
        block = heap.alloc(4096, stream=own)
        gpuheap.memset(block.ptr, 0, 4096, stream=user)
        if {waits}:
            declared.wait(user)
        block.used_on(declared)
        block.free()
        """,
        status=len(kinds),
    )
    assert checked.kinds == kinds


def test_stalled_stream_does_not_let_the_quarantine_take_all_memory(run):
    checked = run("""
        heap = gpuheap.heap()
        stream, stalled = heap.stream(), heap.stream()
        first = heap.alloc(256, stream=stalled)  # It loads a kernel, which waits for the device.
        latch = device.latch(stalled)
        first.fill(0, stream=stalled)
        first.free()
        for _ in range(200):
            heap.alloc(8 * MiB, stream=stream)
        assert heap.stats().peak_held_bytes < 600 * MiB
        latch.release()
        stalled.synchronize()
        gpuheap.verify()
        checked_again = heap.alloc(2)
        print(device.read(checked_again.ptr, 2).hex())
    """)
    assert (checked.kinds, checked.stdout.strip()) == ([], "fb7f")
    assert "a stream was stalled" in checked.result["unchecked"][0]


def test_heap_closes_under_threads_that_allocate(run):
    checked = run("""
        import contextlib
        def allocate(heap, under_way):
            with contextlib.suppress(gpuheap.InvalidArgumentError):
                for _ in range(64):
                    blocks.append(heap.alloc(MiB))
                    under_way.release()

        for _ in range(20):
            heap, under_way, blocks = gpuheap.Heap(), threading.Semaphore(0), []
            threads = [threading.Thread(target=allocate, args=(heap, under_way)) for _ in "ab"]
            for thread in threads:
                thread.start()
            under_way.acquire()
            heap.close()
            for thread in threads:
                thread.join()
    """)
    assert (checked.kinds, checked.result["complete"]) == ([], True)


def test_refused_close_leaves_the_heap_checked(run):
    checked = run(
        """
        heap = gpuheap.Heap(stitch=False)
        stream, block = heap.stream(), heap.alloc(100)
        heap.alloc(16 * MiB, stream=stream).fill(0)
        device.begin_capture(stream)
        heap.alloc(256, stream=stream).fill(0)
        try:
            heap.close()
        except gpuheap.Error:
            device.end_capture(stream)()
        heap.trim()
        assert heap.stats().held_bytes < 16 * MiB
        device.fill_at(block.ptr, 101, 0)
        """,
        status=1,
    )
    assert checked.kinds == ["out-of-bounds"]


def test_capture_is_left_intact_and_keeps_its_temporaries(run):
    checked = run("""
        heap = gpuheap.heap()
        stream = heap.stream()
        earlier = heap.alloc(MiB, stream=stream)
        earlier.fill(3)
        address = earlier.ptr
        spare = [heap.alloc(256) for _ in range(100)]
        stream.synchronize()
        device.begin_capture(stream)
        heap.alloc(MiB, stream=stream).fill(1)
        earlier.free()
        del spare
        heap.alloc(256)
        destroy_graph = device.end_capture(stream)
        gpuheap.verify()
        assert device.read(address, MiB) == bytes([3]) * MiB
        destroy_graph()
        heap.validate()
    """)
    assert (checked.kinds, checked.result["checked_blocks"]) == ([], 102)


def test_capture_that_no_heap_has_seen_survives_its_first_block(run):
    checked = run("""
        heap, stream = gpuheap.heap(), device.driver.create_stream()
        for _ in range(50):
            heap.alloc(256)
        device.begin_capture(stream)
        heap.alloc(MiB, stream=stream)
        heap.alloc(256)
        device.end_capture(stream)()
    """)
    assert checked.kinds == []


@pytest.mark.parametrize("end", ["heap.close()", "del block, heap; gc.collect()"])
def test_blocks_are_tested_before_their_heap_goes(run, end):
    checked = run(
        f"""
        heap = gpuheap.Heap()
        block = heap.alloc(100)
        device.fill_at(block.ptr, 101, 0)
        {end}
        """,
        status=1,
    )
    assert checked.kinds == ["out-of-bounds"]


@pytest.mark.parametrize("mode", ["", "--precise"])
def test_threads_that_share_a_heap_under_a_limit_keep_their_data(run, mode):
    checked = run(
        """
        import random
        from concurrent.futures import ThreadPoolExecutor
        heap = gpuheap.Heap(limit="96MiB")

        def work(seed):
            chance, own, other, live = random.Random(seed), heap.stream(), heap.stream(), []
            for turn in range(300):
                block = heap.alloc(int(2 ** chance.uniform(0, 21)), stream=own)
                block.fill(turn % 251, stream=chance.choice([own, other]))
                own.wait(other)
                live.append((block, turn % 251))
                if len(live) > 6:
                    block, value = live.pop(chance.randrange(7))
                    assert (block.download() == value).all()

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
        heap.validate()
        """,
        mode,
    )
    assert (checked.findings, checked.result["checked_blocks"]) == ([], 1200)
