"""`gpuheap run --numpy`."""

import json

import pytest

from support import MiB


@pytest.fixture
def run(gpuheap, write):
    """Run a program that must succeed. Return what it printed, and the result of the run."""

    def run(source, *options):
        script = write("main.py", "\n    import numpy as np" + source)
        result = gpuheap("run", "--numpy", "--json", "-", *options, script)
        assert result.returncode == 0, result.stderr
        printed, brace, report = result.stdout.partition("{")
        return printed.split(), json.loads(brace + report)

    return run


def test_arrays_are_counted_under_numpy_and_only_on_request(gpuheap, write):
    script = write("main.py", "import numpy; numpy.ones(6 << 20, 'u1')")
    assert "Nothing used the heap" in gpuheap("run", script).stderr
    result = gpuheap("run", "--numpy", "--json", "-", script)
    assert "Peak live by library: numpy 6.0 MiB" in result.stderr
    assert 6 * MiB <= json.loads(result.stdout)["libraries"]["numpy"]["peak_live_bytes"] < 7 * MiB


def test_arrays_of_every_thread_and_context_are_on_the_heap(run):
    _, report = run("""
    import contextvars, threading
    kept = [contextvars.Context().run(np.ones, 8 << 20, "u1")]
    thread = threading.Thread(target=lambda: kept.append(np.ones(8 << 20, "u1")))
    thread.start(), thread.join()
    """)
    assert report["peak_live_bytes"] >= 16 * MiB


def test_limit_raises_memory_error_and_holes_are_stitched(run):
    printed, report = run(
        """
    kept = [np.full(8 << 20, n, "u1") for n in range(14)][::2]
    large = np.full(50 << 20, 99, "u1")
    try:
        np.empty(50 << 20, "u1")
    except MemoryError:
        print("refused", [int(a.max() + a.min()) for a in kept] == list(range(0, 28, 4)))
    """,
        "--limit=128MiB",
    )
    assert printed == ["refused", "True"]
    assert report["stitched_allocations"] > 0
    assert report["peak_held_bytes"] <= 128 * MiB


def test_zeros_are_zero_in_used_memory_and_resize_keeps_the_content(run):
    printed, _ = run("""
    for size in 1, 300, 5000, 3 << 20, (33 << 20) + 123:
        np.full(size, 255, "u1")
        array = np.zeros(size, "u1")
        clean = not array.any()
        array[:] = 7
        array.resize(2 * size, refcheck=False)
        print(clean and array.sum() == 7 * size)
    """)
    assert printed == ["True"] * 5


def test_untouched_and_freed_arrays_cost_no_memory(run):
    printed, report = run("""
    def resident():
        return int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20
    before = resident()
    sparse = np.zeros(20 << 30, "u1")
    np.ones(256 << 20, "u1")
    print(resident() - before)
    """)
    assert int(printed[0]) < 64
    assert report["peak_live_bytes"] > 20 << 30


@pytest.mark.parametrize(
    "work",
    [
        "for _ in range(200): a = np.append(a, np.ones(12_000))",
        "for _ in range(200): a.resize(a.size + 12_000, refcheck=False)",
        "a = [np.zeros(n, 'u1') for n in [(8 << 20) + 123] * 20 + [300_000] * 500]",
        "a = np.zeros(1 << 28, 'u1'); a.resize(a.size + 1, refcheck=False)",
    ],
)
def test_peak_of_resident_memory_is_near_that_of_plain_python(run, python, work):
    source = f"""
    a = np.ones(0)
    {work}
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    plain_kib = int(python("-c", "if True:\n    import numpy as np" + source).stdout)
    assert int(run(source)[0][0]) < plain_kib + 32 * 1024


def test_many_freed_arrays_go_back_to_the_system_and_temporaries_stay(run):
    printed, _ = run("""
    import resource
    def resident():
        return int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20
    def faults():
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    before = resident()
    [np.ones(1 << 20, "u1") for _ in range(256)]
    grown, before = resident() - before, faults()
    for _ in range(100):
        np.zeros(500_000, "u1").fill(1)
    print(grown, faults() - before)
    """)
    assert int(printed[0]) < 80
    assert int(printed[1]) < 1000  # Of 12,000 pages written.


@pytest.mark.parametrize("options", [[], ["--no-stitch"]])
def test_resized_arrays_and_their_neighbours_keep_their_content(run, options):
    printed, _ = run(
        """
    random = np.random.default_rng(0)
    arrays = [np.zeros(0, "u1") for _ in range(5)]
    models = [bytearray() for _ in arrays]
    for turn in range(150):
        which, size = random.integers(5), int(random.integers(3 << 20))
        if turn % 7 == 0:
            arrays[which], models[which] = np.zeros(size, "u1"), bytearray(size)
        else:
            arrays[which].resize(size, refcheck=False)
            models[which] = models[which][:size].ljust(size, b"\\0")
        assert all(array.tobytes() == model for array, model in zip(arrays, models))
        start = int(random.integers(size + 1))
        models[which][start:] = random.bytes(size - start)
        arrays[which][start:] = np.frombuffer(bytes(models[which][start:]), "u1")
    print("same")
    """,
        *options,
    )
    assert printed == ["same"]


def test_arrays_stay_private_across_a_fork(run):
    printed, report = run("""
    import os
    holes = [np.ones(8 << 20, "u1") for _ in range(6)][::2]
    arrays = [np.full(size, 1, "u1") for size in (10, 100_000, 20 << 20, 3 << 20)]
    (parent_wrote, tell_child), values = os.pipe(), lambda: {*map(int, map(np.mean, arrays))}
    if os.fork() == 0:
        os.read(parent_wrote, 1)
        print(*values(), flush=True)
        for array in arrays:
            array.resize(array.size - 1, refcheck=False) if array.size == 10 else None
            array += 2
        print(*values(), flush=True)
        arrays.clear(), holes.clear(), np.full(40 << 20, 9, "u1")
        os._exit(0)
    for array in arrays:
        array[:] = 2
    os.write(tell_child, b"x")
    print(os.wait()[1], *values())
    """)
    assert printed == ["1", "3", "0", "2"]
    parent, child = report["heaps"]
    assert parent["stitched_allocations"] > 0
    assert child["libraries"]["numpy"]["peak_live_bytes"] >= 40 * MiB


def test_array_never_gets_memory_that_a_stream_still_writes(run):
    printed, _ = run("""
    import ctypes, threading, gpuheap
    from gpuheap import _core
    driver, latch = _core.open_driver("host", 0), threading.Event()
    with gpuheap.heap().alloc(8 << 20) as buffer:
        ptr = buffer.ptr
        driver.call(0, lambda: (latch.wait(), ctypes.memset(ptr, 255, 8 << 20), np.ones(9)), [])
    array = np.zeros(8 << 20, "u1")
    latch.set(), driver.synchronize(0)
    print(array.any())
    """)
    assert printed == ["False"]


def test_late_installation_leaves_older_arrays_working(python):
    program = """if True:
        import numpy as np, gpuheap
        older = np.arange(100_000)
        gpuheap.install(numpy=True)
        older.resize(200_000, refcheck=False)
        newer = older + 1
        del older
        print(newer[99_999], gpuheap.heap().stats().libraries["numpy"].live_bytes)
    """
    assert python("-c", program).stdout.split() == ["100000", "1600000"]


def test_heap_that_a_fork_would_share_is_refused(python):
    program = "import gpuheap, numpy; b = gpuheap.heap().alloc(1); gpuheap.install(numpy=True)"
    assert "NumPy keeps its own allocator. The host heap is already" in python("-c", program).stderr
