"""Replaying a graph behind a held stream, and destroying it meanwhile."""

import ctypes

from gpuheap import _core
from support.cuda_calls import cuda, made_by
from support.planted_pinned import flag, kernels, stream, values, wait_for_all
from support.processes import eventually

driver = _core.open_driver("cuda", 0)
has_graphs = driver.has_graphs
watches = []
write = kernels.write(values.ptr, 0, 8, stream)


def watch():
    """Follow the graph that is being captured."""
    watches.append(driver.watch_capture(stream.handle))


def instantiate(graph):
    executable = made_by("cuGraphInstantiateWithFlags", graph, 0)
    cuda("cuGraphDestroy", graph)()
    return executable


def replay_behind_a_hold(
    executable, on=stream.handle, lives=has_graphs, launch=None, destroy_waits=False
):
    held = made_by("cuEventCreate", 2)
    cuda("cuGraphLaunch", executable, on)()  # The first launch may load the kernel.
    cuda("cuStreamSynchronize", on)()
    assert lives()
    kernels.poll(flag, stream)()
    cuda("cuEventRecord", held, stream.handle)()
    cuda("cuStreamWaitEvent", on, held, 0)()
    for _ in range(900):
        (launch or cuda("cuGraphLaunch", executable, on))()
    if destroy_waits:
        assert lives()
        ctypes.memset(flag, 1, 4)
    cuda("cuGraphExecDestroy", executable)()
    assert destroy_waits or lives()
    ctypes.memset(flag, 1, 4)
    wait_for_all()
    eventually(lambda: not lives())
