"""A program pauses its own heap, or the memory of a tag."""

import inspect
import itertools
import threading

import pytest

import gpuheap
from gpuheap import _core
from support import MiB
from support.devices import in_thread
from support.moving import content, filled, is_intact, pattern, scattered
from support.processes import eventually, output_of


def test_all_pages_go_back_and_every_block_returns_bit_for_bit(device):
    heap = device.heap(limit=18 * MiB)
    buffers = scattered(heap)
    for _ in range(2):
        assert heap.pause() == gpuheap.Paused(saved_bytes=18 * MiB)
        assert heap.pause() == gpuheap.Paused()
        assert (heap.stats().held_bytes, heap.stats().host_bytes) == (0, 18 * MiB)
        heap.validate()
        heap.resume()
        heap.resume()
        assert (heap.stats().held_bytes, heap.stats().host_bytes) == (18 * MiB, 0)
        assert is_intact(buffers)
    assert heap.stats().peak_host_bytes == 18 * MiB


def test_idle_memory_is_not_saved(heap):
    live = heap.alloc(4 * MiB)
    heap.alloc(64 * MiB).free()
    assert heap.pause().saved_bytes == live.nbytes


def test_paused_memory_can_be_read_and_written_and_stays_paused(device):
    heap = device.heap(limit=18 * MiB)
    buffers = scattered(heap)
    heap.pause()
    written = buffers.pop(4)
    device.fill(written, 7) if device.name == "cuda" else written.fill(7)
    assert is_intact(buffers)
    assert heap.stats().held_bytes == 0
    heap.resume()
    assert is_intact(buffers)
    assert device.holds(written, 7)


def test_paused_blocks_can_be_freed_and_their_room_is_there_for_others(device):
    heap = device.heap(limit=18 * MiB)
    buffers = scattered(heap)
    heap.pause()
    buffers.pop(4).free()
    heap.trim()
    assert heap.stats().host_bytes == 10 * MiB
    other = filled(heap, 16 * MiB, 9)
    with pytest.raises(gpuheap.OutOfMemoryError, match=r"needs 10\.0 MiB .* limit leaves 2\.0 MiB"):
        heap.resume()
    assert (heap.stats().held_bytes, heap.stats().host_bytes) == (16 * MiB, 10 * MiB)
    other.free()
    heap.resume()
    assert is_intact(buffers)


def test_tags_choose_what_is_paused_and_what_is_kept(heap):
    plain = filled(heap, 100, 0)
    with gpuheap.tagged("weights"):
        weights = filled(heap, 100, 1)
        with gpuheap.tagged("cache", keep=False):
            cache = filled(heap, 6 * MiB, 2)
        in_other_thread = in_thread(lambda: filled(heap, 100, 3)).result()
    assert heap.pause("cache") == gpuheap.Paused(dropped_bytes=6 * MiB)
    assert (heap.stats().held_bytes, heap.stats().host_bytes) == (4 * MiB, 0)
    assert heap.pause("weights") == gpuheap.Paused(saved_bytes=2 * MiB)
    assert is_intact({0: plain, 3: in_other_thread})
    heap.resume("weights")
    assert (heap.stats().held_bytes, heap.stats().host_bytes) == (4 * MiB, 0)
    heap.resume("cache")
    assert is_intact({1: weights})
    assert not content(cache).any()


def test_dropped_memory_that_is_touched_reads_as_zeros_and_keeps_what_is_written(heap):
    with gpuheap.tagged("cache", keep=False):
        written, read, untouched = (filled(heap, 4 * MiB, seed) for seed in range(3))
    heap.pause()
    written.upload(pattern(written.nbytes, 8))
    assert not content(read).any()
    assert (heap.stats().held_bytes, is_intact({8: written})) == (0, True)
    heap.resume()
    assert is_intact({8: written})
    assert not content(untouched).any()


@pytest.mark.parametrize("call", [gpuheap.pause, gpuheap.resume])
@pytest.mark.parametrize("tag", ["never used", "", 3])
def test_unknown_tag_is_refused(call, tag):
    with pytest.raises(gpuheap.InvalidArgumentError, match=repr(tag)):
        call(tag)


def test_pause_waits_for_queued_work(device, heap):
    stream = heap.stream()
    buffer = heap.alloc(4 * MiB, stream=stream)
    latch = device.latch(stream)
    buffer.fill(5, stream=stream)
    with pytest.raises(gpuheap.Error, match="has not finished"):
        heap.pause(timeout=0.05)
    assert heap.stats().held_bytes == 4 * MiB
    pausing = in_thread(heap.pause)
    latch.release()
    pausing.result()
    heap.resume()
    assert device.holds(buffer, 5)


def test_open_capture_is_named_and_stays_valid(device, heap):
    buffer, stream = heap.alloc(MiB), heap.stream()
    device.begin_capture(stream)
    with pytest.raises(gpuheap.Error, match="being captured"):
        heap.pause(timeout=0.05)
    device.end_capture(stream)()
    assert heap.pause().saved_bytes >= buffer.nbytes


def test_plain_segments_are_refused(device):
    heap = device.heap(stitch=False)
    with heap.alloc(MiB), pytest.raises(gpuheap.Error, match="plain segments"):
        heap.pause()


def test_other_threads_go_on_working_through_pauses(heap):
    done = threading.Event()

    def work(seed):
        stream, turns = heap.stream(), 0
        lasting = heap.alloc(3 * MiB, stream=stream)
        while not done.is_set():
            turns += 1
            with heap.alloc((seed + turns % 3) * MiB, stream=stream) as passing:
                for each in lasting, passing:
                    each.fill(turns % 256, stream=stream)
                assert all((content(each) == turns % 256).all() for each in (lasting, passing))
        return turns

    workers = [in_thread(lambda seed=seed: work(seed)) for seed in (1, 2)]
    try:
        eventually(lambda: heap.stats().allocations > 4)
        for _ in range(10):
            heap.pause()
            heap.resume()
    finally:
        done.set()
    assert all(worker.result() > 0 for worker in workers)


def test_host_memory_is_kept_if_asked_or_if_pauses_are_frequent(gpu_like_host, machine):
    heap = gpu_like_host.heap()
    buffer = heap.alloc(4 * MiB)
    for keep, spare in (True, buffer.nbytes), (False, 0), (None, buffer.nbytes), (False, 0):
        heap.pause()
        heap.resume(keep_host_memory=keep)
        assert _core.spare_host_bytes() == spare
    heap.pause()
    heap.resume()
    machine("proc/meminfo", "MemAvailable: 100 kB")
    eventually(lambda: _core.spare_host_bytes() == 0)


@pytest.fixture
def little_may_be_pinned():
    usual = _core.set_most_pinned_bytes(16 * MiB)
    yield
    _core.set_most_pinned_bytes(usual)


def test_pause_leaves_little_pinned_and_resume_pins_it_again(gpu_like_host, little_may_be_pinned):
    heap = gpu_like_host.heap(limit=18 * MiB)
    buffers = scattered(heap)
    for keep in True, False:
        assert heap.pause().saved_bytes == 18 * MiB
        paused = gpu_like_host.driver.inventory()[4]
        heap.resume(keep_host_memory=keep)
        resumed = gpu_like_host.driver.inventory()[4]
        assert resumed > paused if keep else resumed < paused
        assert is_intact(buffers)


def test_large_block_of_a_tag_has_few_pages_to_drop(gpu_like_host):
    heap, before = gpu_like_host.heap(), gpu_like_host.driver.inventory()[0]
    with gpuheap.tagged("cache", keep=False), heap.alloc(256 * MiB):
        assert gpu_like_host.driver.inventory()[0] - before <= 9  # Pages end at round addresses.


@pytest.mark.parametrize("keep", [True, False])
def test_blocks_that_share_a_large_page_of_a_tag_are_touched_and_resumed_apart(heap, keep):
    with gpuheap.tagged("cache", keep=keep):
        heap.alloc(256 * MiB).free()
        written, read, _ = [filled(heap, 6 * MiB, seed) for seed in range(3)]
    before = pattern(read.nbytes, 1) if keep else 0
    heap.pause("cache")
    written.upload(pattern(written.nbytes, 8))
    assert (content(read) == before).all()
    assert heap.stats().held_bytes == 0
    heap.resume("cache")
    heap.validate()
    assert 18 * MiB <= heap.stats().held_bytes < (18 + 32) * MiB
    assert is_intact({8: written})
    assert (content(read) == before).all()


FULL_MACHINES = {
    "machine": {"proc/meminfo": "MemTotal: 99999999 kB\nMemAvailable: 1024 kB\n"},
    "parent of a group": {
        "proc/self/cgroup": "0::/jobs/7\n",
        "sys/fs/cgroup/jobs/7/memory.max": "max\n",
        "sys/fs/cgroup/jobs/memory.max": f"{1024 * MiB}\n",
        "sys/fs/cgroup/jobs/memory.current": f"{1024 * MiB}\n",
        "sys/fs/cgroup/jobs/memory.stat": f"anon 5\ninactive_file {MiB}\n",
    },
    "container with the first version of groups": {
        "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/abc\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{1024 * MiB}\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{1023 * MiB}\n",
    },
}


@pytest.mark.parametrize("files", FULL_MACHINES.values(), ids=FULL_MACHINES)
def test_too_little_host_memory_changes_nothing(gpu_like_host, machine, files):
    heap = gpu_like_host.heap()
    with gpuheap.tagged("cache", keep=False):
        buffers = {0: filled(heap, 4 * MiB, 0)}
    buffers[1] = filled(heap, 4 * MiB, 1)
    for name, text in files.items():
        machine(name, text)
    with pytest.raises(gpuheap.OutOfMemoryError, match=r"needs 4\.0 MiB .* has 1\.0 MiB left"):
        heap.pause()
    assert (heap.stats().held_bytes, is_intact(buffers)) == (8 * MiB, True)


@pytest.mark.parametrize("step", ["pause", "resume", "touch", "resume after a touch"])
def test_nothing_is_lost_whichever_driver_call_fails(gpu_like_host, little_may_be_pinned, step):
    driver = gpu_like_host.driver
    for nth in itertools.count(1):
        with gpu_like_host.heap(limit=18 * MiB) as heap:
            buffers = scattered(heap)
            before = driver.inventory()
            if step != "pause":
                heap.pause()
            if step == "resume after a touch":
                content(buffers[5])
            act = {"pause": heap.pause, "touch": lambda: content(buffers[5])}.get(step, heap.resume)  # noqa: B023
            driver.fail_call(nth)
            try:
                act()
                failed = False
            except gpuheap.Error as error:
                failed = "on request" in str(error)
                assert failed
            was_reached = driver.fail_call(0) == 0
            if failed and step == "pause":
                assert heap.stats().host_bytes == 0
            heap.validate()
            heap.resume(keep_host_memory=False)
            heap.trim()
            assert is_intact(buffers)
            eventually(lambda: driver.inventory()[:3] == before[:3])  # noqa: B023
        if not was_reached:
            break
    assert nth > 10


def test_arena_serves_the_host_while_it_is_paused(heap):
    with heap.arena("4MiB") as arena:
        before = arena.stats()
        heap.pause()
        assert arena.stats() == before
        heap.resume()
        assert arena.stats() == before


def test_numpy_arrays_keep_their_content_under_any_tag():
    program = """
        import gpuheap, numpy
        gpuheap.install(driver="host", numpy=True)
        with gpuheap.tagged("cache", keep=False):
            ones = numpy.ones(1 << 20)
        gpuheap.pause()
        print(ones.sum())
    """
    assert output_of(program) == "1048576.0"


def test_out_of_memory_error_does_not_count_paused_memory_against_the_limit(device):
    heap = device.heap(limit=64 * MiB)
    with heap.alloc(48 * MiB):
        heap.pause()
        with pytest.raises(
            gpuheap.OutOfMemoryError, match=r"holds 64\.0 MiB and has 48\.0 MiB paused"
        ):
            heap.alloc(64 * MiB), heap.alloc(64 * MiB)


def test_resume_that_finds_no_room_names_the_holders(device):
    heap = device.heap(limit=16 * MiB)
    with gpuheap.tagged("weights"):
        weights = heap.alloc(8 * MiB)
    heap.pause("weights")
    cache, line = heap.alloc(12 * MiB), inspect.currentframe().f_lineno
    with pytest.raises(gpuheap.OutOfMemoryError, match="The paused memory needs") as raised:
        heap.resume("weights")
    assert f"{__file__}:{line} (12.0 MiB in 1 block)" in str(raised.value)
    assert "The shortfall is 4.0 MiB." in str(raised.value)
    cache.free()
    heap.resume("weights")
    assert heap.stats().held_bytes == weights.nbytes
