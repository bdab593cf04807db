"""Like planted_cuda.py, for pinned memory that streams and the host use in turns.

A `stall` makes sure that queued work changes the memory after the upload of it is queued.
"""

import contextlib
import ctypes
import mmap
import sys
import threading

import gpuheap
from support.cuda_calls import capture, cuda, made_by
from support.devices import Latch, in_thread, wait_unseen
from support.launches import CudaLaunches

SIZE = 512
HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

heap = gpuheap.heap()
stream, side = heap.stream(), heap.stream()
kernels = CudaLaunches()
values, sevens = heap.alloc(SIZE, stream=stream), heap.alloc(SIZE, stream=stream)
sevens.fill(7)
stream.synchronize()
staging, flag = made_by("cuMemHostAlloc", SIZE, 0), made_by("cuMemHostAlloc", 4, 0)
ctypes.memset(staging, 2, SIZE)
ctypes.memset(flag, 0, 4)
ran = Latch()
tell = HostFunction(lambda _: ran.release())
refill = HostFunction(lambda _: change())
wait_for_all = cuda("cuCtxSynchronize")


def change(at=0):
    ctypes.memset(staging + at, 9, 8)


def upload(at=0, nbytes=SIZE, on=stream):
    return cuda("cuMemcpyHtoDAsync_v2", values.ptr + at, staging + at, nbytes, on.handle)


def download(at=0, nbytes=SIZE, on=stream):
    return cuda("cuMemcpyDtoHAsync_v2", staging + at, sevens.ptr, nbytes, on.handle)


def call(function, on=stream):
    return cuda("cuLaunchHostFunc", on.handle, function, None)


def raise_flag():
    return cuda("cuStreamWriteValue32_v2", stream.handle, flag, 1, 0)


def await_flag():
    while ctypes.c_uint32.from_address(flag).value == 0:
        pass


def graph_of(*work):
    return made_by("cuGraphInstantiateWithFlags", capture(stream.handle, *work), 0)


def replay(graph):
    return cuda("cuGraphLaunch", graph, stream.handle)


@contextlib.contextmanager
def stall():
    latch = Latch()
    stream.call(latch)
    yield latch
    latch.release()
    wait_for_all()


def function_refills_after_the_copy(wrong):
    with stall():
        upload()()  # used
        if wrong:
            change()
        else:
            call(refill)()


def function_on_another_stream_refills(wrong):
    upload()()  # used
    if wrong:
        change()
        return
    side.wait(stream)
    call(refill, on=side)()
    side.synchronize()


def function_tells_before_a_wait_for_an_event(wrong):
    upload()()  # used
    if not wrong:
        call(tell)()
        ran()
    event = stream.record()
    change()
    event.synchronize()


def change_shows_at_a_wait_before_the_function_has_run(wrong):
    earlier = stream.record()
    with stall() as latch:
        upload()()  # used
        call(tell)()
        if wrong:
            change()
        cuda("cuEventSynchronize", earlier.handle)()
        latch.release()
        ran()
        change(8)


def change_shows_before_the_checker_waits_for_room(wrong):
    with stall() as latch:
        upload()()  # used
        call(tell)()
        if wrong:
            change()
        for _ in range(200):
            kernels.idle(stream)()
        latch.release()
        ran()


def copy_within_the_host_waits(wrong):
    upload()()  # used
    cuda("cuMemcpyAsync", flag, staging, 4, (side if wrong else stream).handle)()
    assert ctypes.string_at(flag, 4) == ctypes.string_at(staging, 4)
    change(8)


def empty_copy_is_no_wait(wrong):
    upload()()  # used
    cuda("cuMemcpyAsync", 0, 0, 0, stream.handle)()
    if not wrong:
        stream.synchronize()
    change()


def graph_has_only_a_function(wrong):
    replay(graph_of(call(tell)))()
    stream.synchronize()
    upload()()  # used
    if not wrong:
        stream.synchronize()
    change()


def stream_call_tells(wrong):
    upload()()  # used
    (side if wrong else stream).call(ran.release)
    ran()
    change()


def flag_tells_before_a_wait_for_an_event(wrong):
    upload()()  # used
    if not wrong:
        raise_flag()()
        await_flag()
    event = stream.record()
    change()
    event.synchronize()


def graph_tells_by_a_function(wrong):
    graph = graph_of(kernels.idle(stream), call(tell))
    upload()()  # used
    if not wrong:
        replay(graph)()
        ran()
    change()


def graph_tells_of_its_own_upload_by_a_flag(wrong):
    graph = graph_of(upload(), *[raise_flag()] * (not wrong))
    replay(graph)()  # used
    if not wrong:
        await_flag()
    change()


def replay_follows_a_function_that_is_no_part_of_it(wrong):
    call(tell, on=side)()
    side.synchronize()
    replay(graph_of(upload()))()  # used
    if not wrong:
        stream.synchronize()
    change()


def replay_downloads_to_its_source_after_an_eager_step(wrong):
    graph = graph_of(upload(), *[download()] * (not wrong))
    download()()
    stream.synchronize()
    ctypes.memset(staging, 3, SIZE)
    replay(graph)()  # used
    if wrong:
        change()


def replay_downloads_beside_its_source(wrong):
    replay(graph_of(download(0, 4), upload(256, 256)))()  # used
    if not wrong:
        stream.synchronize()
    change(256)


def graph_that_downloaded_there_is_gone(wrong):
    graph = graph_of(download())
    replay(graph)()
    stream.synchronize()
    cuda("cuGraphExecDestroy", graph)()
    upload()()  # used
    if not wrong:
        stream.synchronize()
    change()


def upload_does_not_wait_for_a_replays_download(wrong):
    replay(graph_of(download()))()  # used_before
    if not wrong:
        side.wait(stream)
    upload(on=side)()  # used


def short_download_follows_a_long_one(wrong):
    with stall():
        if not wrong:
            download()()
        download(0, 4)()
        upload(64, 64)()  # used
        if wrong:
            change(64)


def empty_download_lies_in_the_source(wrong):
    upload()()  # used_before
    download(8, int(wrong), on=side)()  # used


def fill_does_not_wait_for_the_upload(wrong):
    upload()()  # used_before
    if not wrong:
        side.wait(stream)
    cuda("cuMemsetD8Async", staging, 9, SIZE, side.handle)()  # used


def stream_stores_a_word_in_the_source(wrong):
    with stall():
        cuda("cuStreamWriteValue32_v2", stream.handle, flag if wrong else staging, 5, 0)()
        upload()()  # used
        if wrong:
            change()


def first_of_many_chunks_changes(wrong):
    for at in range(SIZE):
        upload(at, 1)()  # used
    if not wrong:
        stream.synchronize()
    ctypes.memset(staging, 9, 1)


def registered_target_is_unmapped(wrong):
    array = mmap.mmap(-1, 1 << 20)
    address = ctypes.addressof(ctypes.c_char.from_buffer(array))
    cuda("cuMemHostRegister_v2", address, len(array), 0)()
    cuda("cuMemcpyDtoHAsync_v2", address, sevens.ptr, SIZE, stream.handle)()  # used
    if wrong:
        wait_unseen(stream)
    else:
        cuda("cuMemHostUnregister", address)()
    array.close()
    stream.synchronize()


# In these the checker cannot tell who made the change, and so may only suspect the host.


def kernel_fills_through_a_large_argument():
    with stall():
        kernels.mark_used([staging], [], stream)()
        upload()()


def kernel_refills_through_a_large_argument():
    with stall():
        upload()()
        kernels.mark_used([staging], [], stream)()


def replay_refills_through_a_large_argument():
    replay(graph_of(upload(), kernels.mark_used([staging], [], stream)))()


def kernel_fills_what_lies_before_its_pointer():
    with stall():
        kernels.write(staging + 64, -64, 128, stream)()
        upload(0, 64)()


def host_refills_beside_a_kernel_that_reads_further_on():
    upload(0, 256)()
    kernels.read(staging + 256, 0, 4, stream)()
    change()


def function_of_a_graph_fills():
    graph = graph_of(kernels.idle(stream), call(refill))
    with stall():
        replay(graph)()
        upload()()


def earlier_of_two_functions_fills():
    with stall():
        call(refill)()
        side.wait(stream)
        call(tell)()
        upload(on=side)()


def buffer_is_unpinned_while_another_thread_waits():
    """The other thread's waits come while CUDA holds the buffer, and after it has let go."""
    nothing, is_over = HostFunction(lambda _: None), threading.Event()
    context, event = made_by("cuCtxGetCurrent"), made_by("cuEventCreate", 0)
    target = heap.alloc(256 << 10, stream=stream)

    def keep_waiting():
        cuda("cuCtxSetCurrent", context)()
        while not is_over.is_set():
            call(nothing, on=side)()
            cuda("cuEventRecord", event, side.handle)()
            cuda("cuEventSynchronize", event)()

    other = in_thread(keep_waiting)
    target.fill(1)
    for turn in range(2000):
        buffer = made_by("cuMemHostAlloc", target.nbytes, 0)
        ends = (buffer, target.ptr) if turn % 2 else (target.ptr, buffer)
        cuda("cuMemcpyAsync", *ends, target.nbytes, stream.handle)()
        cuda("cuMemFreeHost", buffer)()
    is_over.set()
    other.result()


def graph_is_edited_during_a_capture():
    edit = cuda("cuGraphNodeSetEnabled", 0, 0, 0)
    replay(graph_of(call(refill), edit, upload()))()


def uploads_are_too_many_to_follow():
    count = 1100
    source, target = made_by("cuMemHostAlloc", count, 0), heap.alloc(count, stream=stream)
    for at in range(count):
        cuda("cuMemcpyHtoDAsync_v2", target.ptr + at, source + at, 1, stream.handle)()


if __name__ == "__main__":
    globals()[sys.argv[1]](*(twin == "wrong" for twin in sys.argv[2:]))
    wait_for_all()
