"""Programs that copy a captured graph in several ways, and replay it behind a held stream."""

import ctypes
import sys
import threading

import gpuheap
from support import MiB
from support.cuda_calls import capture, cuda, made_by, new_context, succeed
from support.devices import in_thread
from support.held_replays import (
    has_graphs,
    instantiate,
    replay_behind_a_hold,
    watch,
    watches,
    write,
)
from support.planted_pinned import HostFunction, flag, heap, kernels, side, stream, wait_for_all
from support.processes import eventually

NOT_PERMITTED = 800


def captured(*work):
    return capture(stream.handle, write, *work)


def plain():
    return instantiate(captured())


def with_a_temporary():
    return instantiate(captured(lambda: heap.alloc(512, stream=stream).free()))


def second_of_one_graph():
    graph = captured()
    cuda("cuGraphExecDestroy", made_by("cuGraphInstantiateWithFlags", graph, 0))()
    return instantiate(graph)


def cloned():
    graph = captured()
    clone = made_by("cuGraphClone", graph)
    cuda("cuGraphDestroy", graph)()
    return instantiate(clone)


def captured_twice():
    graph = captured()
    cuda("cuStreamBeginCaptureToGraph", stream.handle, graph, None, None, 0, 0)()
    write()
    cuda("cuStreamEndCapture", stream.handle, ctypes.byref(ctypes.c_uint64()))()
    return instantiate(graph)


def updated():
    return update(plain())


def made_in_a_context_that_ends():
    graph, primary, ending = captured(), made_by("cuCtxGetCurrent"), new_context("separate")
    cuda("cuCtxSetCurrent", ending)()
    executable = instantiate(graph)
    cuda("cuCtxSetCurrent", primary)()
    cuda("cuCtxDestroy_v2", ending)()
    return executable


def update(executable):
    graph = captured()
    cuda("cuGraphExecUpdate_v2", executable, graph, ctypes.create_string_buffer(24))()
    cuda("cuGraphDestroy", graph)()
    return executable


def older_than_the_hooks():
    executable = plain()
    gpuheap.install()
    return update(executable)


def address_of_launch():
    return ctypes.cast(ctypes.CDLL("libcuda.so.1").cuGraphLaunch, ctypes.c_void_p).value


def replay_unheard():
    """As native code would, which kept the function's address from before a late install()."""
    inverted = ~address_of_launch()
    gpuheap.install()
    assert address_of_launch() != ~inverted
    unheard = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint64, ctypes.c_uint64)(~inverted)
    executable = plain()

    def launch():
        succeed(unheard(executable, stream.handle), "cuGraphLaunch")

    replay_behind_a_hold(executable, launch=launch)

    executable = instantiate(captured(watch))
    ctypes.memset(flag, 0, 4)
    kernels.poll(flag, stream)()
    launch()
    update(executable)
    assert watches[0].graph_alive()
    ctypes.memset(flag, 1, 4)
    cuda("cuGraphExecDestroy", executable)()
    eventually(lambda: not has_graphs())


def after_destroying_a_graph_in_flight(ask):
    """It is repeated, since a call that does not wait may let the other thread run by chance."""
    small = gpuheap.Heap(limit=96 * MiB)
    sys.setswitchinterval(1000)  # The other thread gets the GIL only once this one waits.
    for _ in range(10):
        executable = instantiate(captured(lambda: small.alloc(64 * MiB, stream=stream).free()))
        ctypes.memset(flag, 0, 4)
        kernels.poll(flag, stream)()
        cuda("cuGraphLaunch", executable, stream.handle)()
        cuda("cuGraphExecDestroy", executable)()
        asking = threading.Event()
        released = in_thread(lambda asking=asking: asking.wait() and ctypes.memset(flag, 1, 4))
        asking.set()
        ask(small)
        released.result()
        wait_for_all()


def allocate(small):
    small.alloc(64 * MiB, stream=side).free()


def trim(small):
    small.trim()
    assert small.stats().held_bytes == 0


def not_destroyed_by_a_host_function():
    """For the simulator: CUDA forbids the call there, and does not promise to refuse it."""
    executable, statuses = plain(), []
    destroy = ctypes.CDLL("libcuda.so.1").cuGraphExecDestroy
    attempt = HostFunction(lambda _: statuses.append(destroy(ctypes.c_uint64(executable))))
    cuda("cuLaunchHostFunc", stream.handle, attempt, None)()
    wait_for_all()
    assert statuses == [NOT_PERMITTED]
    return executable


def replay_in_a_green_context():
    primary = made_by("cuCtxGetCurrent")
    cuda("cuCtxSetCurrent", new_context("green"))()
    green = made_by("cuStreamCreate", 1)
    cuda("cuCtxSetCurrent", primary)()
    replay_behind_a_hold(plain(), on=green)


def end_a_context_under_a_replay():
    """For the simulator, which tells when the context's end has begun to wait."""
    executable, primary = plain(), made_by("cuCtxGetCurrent")
    ending = new_context("separate")
    cuda("cuCtxSetCurrent", ending)()
    its_stream = made_by("cuStreamCreate", 1)
    kernels.poll(flag, its_stream)()
    cuda("cuGraphLaunch", executable, its_stream)()
    cuda("cuGraphExecDestroy", executable)()
    cuda("cuCtxSetCurrent", primary)()
    ended = in_thread(cuda("cuCtxDestroy_v2", ending))
    cuda("simulatedWaitForWaiter")()
    assert has_graphs()
    ctypes.memset(flag, 1, 4)
    ended.result()
    eventually(lambda: not has_graphs())


if sys.argv[1] == "green":
    replay_in_a_green_context()
elif sys.argv[1] == "unheard":
    replay_unheard()
elif sys.argv[1] in ("allocate", "trim"):
    after_destroying_a_graph_in_flight(globals()[sys.argv[1]])
elif sys.argv[1] == "context ends":
    end_a_context_under_a_replay()
else:
    replay_behind_a_hold(globals()[sys.argv[1]]())
print("done")
