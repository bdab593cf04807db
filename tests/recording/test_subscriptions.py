import ctypes
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpuheap
from support import KiB, MiB, c_calls
from support.devices import PATIENCE, in_thread
from support.processes import output_of


@pytest.fixture(autouse=True)
def no_garbage_of_other_tests():
    gc.collect()


def test_subscriber_hears_of_every_call_in_order(device, heap):
    stream, events = heap.stream(), []
    with gpuheap.subscribe(events.append):
        memory = gpuheap.alloc_pinned(100, driver=device.name)
        first, second = heap.alloc(100, stream), heap.alloc(100, stream)
        a, b, host = first.ptr, second.ptr, memory.ptr
        first.fill(0)
        first.upload(memory)
        second.copy_from(first)
        second.download(memory)
        first.free()
        del second, memory
    heap.alloc(1).fill(0)
    on = stream.handle
    assert events == [
        ("alloc_pinned", host, 100, None, 0, None, None, None),
        ("alloc", a, 100, 0, on, "gpuheap", None, None),
        ("alloc", b, 100, 0, on, "gpuheap", None, None),
        ("fill", a, 100, 0, on, None, None, None),
        ("copy", a, 100, 0, on, None, "to_device", host),
        ("copy", b, 100, 0, on, None, "on_device", a),
        ("copy", b, 100, 0, on, None, "to_host", host),
        ("free", a, 100, 0, on, "gpuheap", None, None),
        ("free", b, 100, 0, on, "gpuheap", None, None),
        ("free_pinned", host, 100, None, 0, None, None, None),
    ]


def test_staging_and_refused_calls_raise_no_events(heap):
    buffer, events = heap.alloc(9 * MiB), []
    with gpuheap.subscribe(events.append):
        buffer.upload(buffer.download())
        for refused in (lambda: heap.alloc(2**50), lambda: buffer.upload(b"1")):
            with pytest.raises(gpuheap.Error):
                refused()
    assert [(event.kind, event.nbytes) for event in events] == [("copy", 9 * MiB)] * 2


def test_callback_makes_every_call_while_other_threads_allocate(calls):
    heard, wrong, together = [], [], threading.Barrier(4)

    def callback(event):
        heard.append((event.kind, event.nbytes, threading.get_ident()))
        if event.kind != "alloc":
            return
        together.wait(PATIENCE)  # All four are inside the callback at once.
        ptr, out = calls.malloc(256 * KiB), bytearray(256 * KiB)
        calls.memset(ptr, 1, 256 * KiB)
        calls.memcpy_to_device_async(ptr, bytes([2]) * (128 * KiB), 128 * KiB)
        calls.memcpy_to_host(out, ptr, 256 * KiB)
        calls.free(ptr)
        wrong.append(out != bytes([2]) * (128 * KiB) + bytes([1]) * (128 * KiB))

    def allocate(nbytes):
        for _ in range(10):
            calls.free(calls.malloc(nbytes))
        return [(kind, nbytes, threading.get_ident()) for kind in ("alloc", "free")] * 10

    with gpuheap.subscribe(callback), ThreadPoolExecutor(4) as pool:
        expected = [event for events in pool.map(allocate, range(1, 5)) for event in events]
    assert sorted(heard) == sorted(expected)
    assert wrong == [False] * 40


def test_block_can_be_read_during_its_free_event_and_not_freed_again(calls):
    ptr, out, refusals = calls.malloc(4), bytearray(4), []

    def callback(event):
        calls.memcpy_to_host(out, event.ptr, 4)
        try:
            calls.free(event.ptr)
        except gpuheap.InvalidArgumentError as error:
            refusals.append(error)

    calls.memset(ptr, 5, 4)
    with gpuheap.subscribe(callback):
        calls.free(ptr)
    assert (out, len(refusals)) == (b"\5" * 4, 1)


def test_subscriber_that_raises_damages_nothing(heap, monkeypatch):
    reports, events = [], []
    monkeypatch.setattr(sys, "unraisablehook", reports.append)
    with gpuheap.subscribe(lambda event: 1 / 0), gpuheap.subscribe(events.append):
        with heap.alloc(8) as buffer:
            buffer.fill(3)
            assert buffer.download().tolist() == [3] * 8
        with pytest.raises(KeyError):
            heap.alloc(8), {}["the buffer is freed while this unwinds"]
    assert [report.exc_type for report in reports] == [ZeroDivisionError] * 6
    assert (len(events), heap.stats().live_bytes) == (6, 0)


def test_interrupt_inside_a_subscriber_reaches_the_program():
    program = """
        import gpuheap
        def interrupted(event):
            if event.kind == "alloc":
                raise KeyboardInterrupt
        heap = gpuheap.Heap(driver="host")
        try:
            with gpuheap.subscribe(interrupted):
                heap.alloc(8)
                for _ in range(1000): pass
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert output_of(program) == "interrupted"


def test_callback_may_end_its_subscription_and_begin_another(heap):
    first, second, begun = [], [], []

    def once(event):
        first.append(event.kind)
        subscription.close()
        begun.append(gpuheap.subscribe(lambda event: second.append(event.kind)))

    subscription = gpuheap.subscribe(once)
    heap.alloc(8)
    begun[0].close()
    subscription.close()
    assert (first, second) == (["alloc"], ["free"])


def test_callback_may_close_the_heap(heap):
    buffer = heap.alloc(8)
    with gpuheap.subscribe(lambda event: heap.close()):
        buffer.free()
    assert (heap.closed, heap.stats().held_bytes) == (True, 0)


def test_closed_subscription_lets_go_of_its_callback():
    def callback(event): ...

    alive = weakref.ref(callback)
    gpuheap.subscribe(callback).close()
    del callback
    assert alive() is None
    with pytest.raises(gpuheap.InvalidArgumentError, match="not callable"):
        gpuheap.subscribe(3)


def test_exit_is_quiet_while_a_daemon_thread_is_in_a_subscriber():
    program = """
        import ctypes, os, threading, gpuheap
        libc, inside = ctypes.CDLL(None), threading.Event()
        readable, writable = os.pipe()
        # Exit handlers run after Python has ended, the latest first: wake the thread, then linger.
        libc["__cxa_atexit"](libc.usleep, ctypes.c_void_p(200_000), None)
        libc["__cxa_atexit"](libc.close, ctypes.c_void_p(writable), None)
        heap = gpuheap.Heap(driver="host")
        buffer = heap.alloc(8)
        gpuheap.subscribe(lambda event: (inside.set(), os.read(readable, 1)))
        threading.Thread(target=heap.alloc, args=[8], daemon=True).start()
        inside.wait()
        print("done")
    """
    assert output_of(program) == "done"


def test_c_subscriber_gets_the_same_events_and_unsubscribing_waits_for_it(shared_heap):
    heard, entered, may_leave = [], threading.Event(), threading.Event()

    @c_calls.Callback
    def callback(event, user_data):
        event = event.contents
        entered.set()
        may_leave.wait(PATIENCE)
        heard.append((event.kind, event.ptr, event.nbytes, event.library, event.device, user_data))

    def unsubscribe():
        c_calls.call("gpuheapUnsubscribe", subscription)
        return list(heard)

    subscription = ctypes.c_uint64()
    c_calls.call("gpuheapSubscribe", ctypes.byref(subscription), callback, ctypes.c_void_p(77))
    allocation = in_thread(lambda: gpuheap.malloc(100))
    assert entered.wait(PATIENCE)
    ending = in_thread(unsubscribe)
    with pytest.raises(TimeoutError):
        ending.result(timeout=0.05)
    may_leave.set()
    assert ending.result() == [(0, allocation.result(), 100, b"malloc", 0, 77)]
    gpuheap.free(allocation.result())
    assert len(heard) == 1
