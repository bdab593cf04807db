import gc
import sys
import threading

import cupy
import cupyx
import numpy as np

MiB = 1 << 20
_WAIT = cupy.RawKernel(
    """extern "C" __global__ void wait(long long cycles) {
         for (const long long start = clock64(); clock64() - start < cycles;) {}
       }""",
    "wait",
)


def raw(nbytes):
    return cupy.empty(nbytes, "u1")


def stall(seconds=0.3):
    """Keep the current stream busy for long enough that the host runs far ahead of it."""
    _WAIT((1,), (1,), (np.int64(seconds * 2e9),))


def refusal(nbytes):
    try:
        raw(nbytes)
    except cupy.cuda.memory.OutOfMemoryError as error:
        return error
    return None


def computes():
    holes = [raw(8 * MiB) for _ in range(8)][::2]
    x = cupy.asarray(np.random.default_rng(0).random((1500, 1500)))
    results = [x @ x, cupy.sort(x.ravel()), abs(cupy.fft.fft2(x)), cupy.cumsum(x > 0.5), x[:0]]
    return [len(holes), *(float(result.sum()) for result in results)]


def pool_counts():
    pool, seen = cupy.get_default_memory_pool(), []
    cupy.cuda.set_allocator(pool.malloc)
    small, large = cupy.empty(100, "f4"), raw(64 * MiB)
    seen += pool.used_bytes(), small.data.mem.size, pool.total_bytes() >= pool.used_bytes()
    del small, large
    seen += pool.used_bytes(), pool.free_bytes() >= 64 * MiB, pool.n_free_blocks() > 0
    pool.free_all_blocks()
    return [*seen, pool.total_bytes(), pool.n_free_blocks(), isinstance(pool, cupy.cuda.MemoryPool)]


def pool_limits():
    pool = cupy.get_default_memory_pool()
    seen = [pool.get_limit(), str(refusal(300 * MiB))]
    pool.set_limit(size=64 * MiB)
    kept = raw(40 * MiB)
    seen += str(refusal(40 * MiB)), refusal(20 * MiB)
    pool.set_limit(fraction=0.01)
    seen += pool.get_limit(), refusal(300 * MiB)
    pool.set_limit(0)
    return [*seen, str(refusal(1 << 40)), kept.size]


def pool_objects():
    pool, pointer = cupy.get_default_memory_pool(), cupy.cuda.alloc(1000)
    seen = [cupy.cuda.get_allocator().__self__ is pool, int(pointer.mem) == pointer.ptr]
    pointer.mem.free(), pointer.mem.free()
    seen += pool.used_bytes(), pointer.mem.ptr, pointer.mem.size, pointer.mem.identity
    pinned = cupy.cuda.alloc_pinned_memory(5000)
    seen += pinned.size(), len(np.frombuffer(pinned, "u1")), int(pinned.mem) == pinned.ptr
    pinned.mem.free()
    return [*seen, pinned.mem.ptr, pinned.mem.size]


def limit_that_is_lowered_below_the_cache():
    pool = cupy.get_default_memory_pool()
    raw(64 * MiB)
    pool.set_limit(size=16 * MiB)
    seen = [refusal(48 * MiB), pool.total_bytes(), pool.free_bytes(), str(refusal(65 * MiB))]
    pool.free_all_blocks()
    return [*seen, pool.total_bytes(), str(refusal(48 * MiB))]


def frees_the_blocks_of_one_stream():
    """Only a stream that has free blocks makes CuPy wait for the device."""
    pool = cupy.get_default_memory_pool()
    busy, unused = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    with busy:
        scratch = raw(64 * MiB)
        stall(1)
        del scratch
    pool.free_all_blocks(unused)
    seen = [busy.done, pool.total_bytes()]
    busy.synchronize()
    pool.free_all_blocks(busy)
    return [*seen, pool.total_bytes()]


def memory_hooks():
    events = []

    class Hook(cupy.cuda.MemoryHook):
        def malloc_postprocess(self, **details):
            events.append(["malloc", details["size"], details["mem_size"], details["mem_ptr"] > 0])

        def free_postprocess(self, **details):
            events.append(["free", details["mem_size"]])

    with Hook():
        raw(1000)
    raw(2000)
    return events


def streams_keep_their_arrays():
    reader, writer = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    sums = []
    for home in cupy.cuda.Stream.null, reader:
        with home:
            x, total = cupy.ones(32 * MiB, "u1"), cupy.zeros((), "u8")
            stall(0), x.sum(out=total), x.fill(1)  # Loading a kernel would wait for the stall.
        cupy.cuda.Device().synchronize()
        with reader:
            stall()
            x.sum(out=total)
            del x
        with writer:
            others = [raw(32 * MiB) for _ in range(4)]
            for other in others:
                other.fill(7)
        reader.synchronize()
        sums.append(int(total))
    return sums


def short_lived_streams_in_threads():
    wrong = []

    def work(number):
        for turn in range(40):
            with cupy.cuda.Stream(non_blocking=True):
                x = cupy.full((turn % 5 + 1) * MiB, number, "i4") * 2
                wrong.append(int((x != 2 * number).sum()))

    threads = [threading.Thread(target=work, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [len(wrong), sum(wrong)]


def graph_with_temporaries():
    count, stream = 4 * MiB, cupy.cuda.Stream(non_blocking=True)
    x, offset, out = (cupy.full(count, value, "f4") for value in (1, 5, 0))
    cupy.add((x * 2 + 1) * 3, offset, out=out)
    cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        cupy.add((x * 2 + 1) * 3, offset, out=out)
        del offset
        graph = stream.end_capture()
        others = [cupy.full(count, -1, "f4") for _ in range(6)]
    others += [cupy.full(count, -1, "f4") for _ in range(6)]
    x.fill(2)
    cupy.cuda.Device().synchronize()
    graph.launch(stream)
    stream.synchronize()
    return [float(out.min()), float(out.max()), all(bool((o == -1).all()) for o in others)]


def frees_blocks_beside_a_capture():
    stream, x = cupy.cuda.Stream(non_blocking=True), cupy.ones(MiB, "f4")
    x * 2, raw(64 * MiB)
    cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        doubled = x * 2
    cupy.get_default_memory_pool().free_all_blocks()
    stream.end_capture().launch(stream)
    stream.synchronize()
    return float(doubled.sum())


def fft_plans_give_way():
    heap, cache = sys.modules["gpuheap"].heap(), cupy.fft.config.get_plan_cache()
    cupy.fft.fft(cupy.ones(3_000_017, "c16"))
    gc.collect()
    in_plans = cache.get_curr_memsize()
    raw(heap.limit - in_plans // 2)
    return [in_plans > 16 * MiB, cache.get_curr_size(), refusal(heap.limit + 1).__notes__[0]]


def pinned_memory():
    stream, sums = cupy.cuda.Stream(non_blocking=True), []
    stall(0)
    with stream:
        stall()
        uploads = [cupy.asarray(np.full(3 * MiB, value, "u1")) for value in range(4)]
        sums += [int(upload.sum()) for upload in uploads]
    pinned = cupyx.zeros_pinned(5 * MiB + 1, "u1")
    cupy.ones(pinned.size, "u1").get(out=pinned)
    is_pinned = cupy.cuda.pinned_memory.is_memory_pinned(pinned.ctypes.data)
    return [*sums, int(pinned.sum()), is_pinned, cupyx.empty_pinned(0).size]


def installs_late():
    import warnings

    import gpuheap

    older = cupy.ones(MiB, "u1")
    cupy.get_default_memory_pool().set_limit(64 * MiB)
    with warnings.catch_warnings(record=True) as heard:
        gpuheap.install()
    newer = older + older
    live = gpuheap.heap().stats().libraries["cupy"].live_bytes
    return [int(newer.sum()), live, refusal(65 * MiB) is not None, str(heard[0].message)]


def replaces_the_allocator():
    cupy.cuda.set_allocator(cupy.cuda.MemoryPool().malloc)
    return raw(9).size
