"""What other threads, streams and the collector may do in the middle of a call to an arena."""

import pytest

import gpuheap
from gpuheap import _core
from gpuheap.arenas.service import Service
from support import MiB
from support.devices import PATIENCE, in_thread
from support.processes import eventually

CALLS = {
    "stats": lambda arena, ptr: arena.stats(),
    "blocks": lambda arena, ptr: arena.blocks(),
    "malloc": lambda arena, ptr: arena.malloc(100),
    "free": lambda arena, ptr: arena.free(ptr),
    "trim": lambda arena, ptr: arena.trim(),
    "reset": lambda arena, ptr: arena.reset(),
    "close": lambda arena, ptr: arena.close(),
}


@pytest.fixture
def arena(heap):
    return heap.arena("8MiB")


@pytest.fixture
def after_the_wait(monkeypatch):
    """Run a function once, when a call has waited for the device and has no access yet."""
    real, pending = _core.wait_for_device, []

    def wait(driver):
        waited = real(driver)
        if pending:
            pending.pop()()
        return waited

    monkeypatch.setattr(_core, "wait_for_device", wait)
    return pending.append


@pytest.fixture
def before_a_request(monkeypatch):
    """Run a function once, when a call is about to touch the arena's memory."""
    real, pending = Service._ask, []

    def ask(self, request, arguments, items=None):
        if pending and len(arguments):
            pending.pop()()
        return real(self, request, arguments, items)

    monkeypatch.setattr(Service, "_ask", ask)
    return pending.append


def on_stream(stream, function):
    stream.call(function)
    stream.synchronize()


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("closer", ["heap's thread", "collector", "stream"])
def test_call_keeps_the_memory_to_its_end(heap, arena, before_a_request, closer, call):
    stream, ptr = heap.stream(), arena.malloc(100)
    close = {
        "heap's thread": lambda: in_thread(heap.close).result(PATIENCE),
        "collector": arena.close,
        "stream": lambda: (on_stream(stream, arena.close), heap.trim()),
    }[closer]

    def interrupt():
        close()
        assert arena.closed
        assert heap.stats().held_bytes == 8 * MiB

    before_a_request(interrupt)
    if (closer, call) == ("heap's thread", "trim"):
        with pytest.raises(gpuheap.InvalidArgumentError, match="closed"):
            arena.trim()
    else:
        CALLS[call](arena, ptr)
    eventually(lambda: heap.stats().held_bytes == 0)


def test_new_arena_keeps_the_memory_while_it_is_laid_out(heap, before_a_request):
    def interrupt():
        heap.close()
        assert heap.stats().held_bytes == 8 * MiB

    before_a_request(interrupt)
    assert heap.arena("8MiB").closed
    eventually(lambda: heap.stats().held_bytes == 0)


def test_buffer_of_an_arena_that_closes_meanwhile_is_invalid(heap, arena, before_a_request):
    ptr = arena.malloc(100)
    before_a_request(arena.close)
    assert arena.buffer(ptr).freed
    assert heap.stats().held_bytes == 0


@pytest.mark.parametrize("closing", ["arena", "heap"])
def test_free_does_nothing_if_the_arena_closes_during_its_wait(
    heap, arena, after_the_wait, closing
):
    ptr = arena.malloc(100)
    after_the_wait({"arena": arena, "heap": heap}[closing].close)
    arena.free(ptr)
    assert heap.stats().held_bytes == 0


def test_call_leaves_a_free_of_the_same_address_that_it_has_not_waited_for(heap, after_the_wait):
    arena, stream = heap.arena("2MiB"), heap.stream()
    ptr = arena.malloc(MiB)
    on_stream(stream, lambda: arena.free(ptr))

    def allocate_and_free_again():
        assert arena.malloc(MiB) == ptr
        on_stream(stream, lambda: arena.free(ptr))

    after_the_wait(allocate_and_free_again)
    assert arena.stats().live_blocks == 1
    assert arena.stats().live_blocks == 0


def test_call_ends_although_frees_keep_coming(heap, arena, after_the_wait):
    stream, pointers = heap.stream(), [arena.malloc(100) for _ in range(20)]

    def free_one_more():
        on_stream(stream, lambda: arena.free(pointers.pop()))
        if pointers:
            after_the_wait(free_one_more)

    after_the_wait(free_one_more)
    arena.stats()
    assert len(pointers) > 10
    while pointers:
        arena.stats()
    assert arena.stats().live_blocks == 0


def test_free_during_a_reset_is_no_double_free(arena, before_a_request):
    ptr = arena.malloc(100)
    before_a_request(lambda: arena.free(ptr))
    before_a_request(lambda: None)  # The first request only reads the counters.
    arena.reset()
    assert arena.stats() == (0, 0, 8 * MiB, 0, 0, 0)
