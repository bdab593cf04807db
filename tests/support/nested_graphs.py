"""Like tied_graphs.py, for a captured graph that goes into another one."""

import ctypes
import struct
import sys

from support.cuda_calls import capture, cuda, made_by
from support.held_replays import instantiate, replay_behind_a_hold, watch, watches, write
from support.planted_pinned import stream, wait_for_all
from support.processes import eventually

CHILD, CONDITIONAL = 4, 13


def captured():
    return capture(stream.handle, write, watch)


def describe(kind, *words):
    """A CUgraphNodeParams."""
    return ctypes.create_string_buffer(struct.pack(f"i12x{len(words)}Q", kind, *words), 256)


def embed(graph, parent=None):
    parent = parent or made_by("cuGraphCreate", 0)
    node = made_by("cuGraphAddChildGraphNode", parent, None, 0, graph)
    cuda("cuGraphDestroy", graph)()
    return parent, node


def inside(node):
    graph = ctypes.c_uint64()
    cuda("cuGraphChildGraphNodeGetGraph", node, ctypes.byref(graph))()
    return graph.value


def only_node_of(graph):
    node = ctypes.c_uint64()
    cuda("cuGraphGetNodes", graph, ctypes.byref(node), ctypes.byref(ctypes.c_size_t(1)))()
    return node.value


def child():
    return instantiate(embed(captured())[0])


def grandchild():
    return instantiate(embed(embed(captured())[0])[0])


def added_to_an_embedded_graph():
    parent, node = embed(made_by("cuGraphCreate", 0))
    embed(captured(), inside(node))
    return instantiate(parent)


def in_a_clone():
    parent, _ = embed(captured())
    clone = made_by("cuGraphClone", parent)
    cuda("cuGraphDestroy", parent)()
    return instantiate(clone)


def copied_out_of_a_copy():
    parent, node = embed(embed(captured())[0])
    clone = made_by("cuGraphClone", inside(only_node_of(inside(node))))
    cuda("cuGraphDestroy", parent)()
    return instantiate(clone)


def described(is_moved=False):
    parent, graph = made_by("cuGraphCreate", 0), captured()
    made_by("cuGraphAddNode_v2", parent, None, None, 0, describe(CHILD, graph, is_moved))
    if not is_moved:
        cuda("cuGraphDestroy", graph)()
    return instantiate(parent)


def moved():
    return described(is_moved=True)


def in_place_of_a_child():
    (parent, node), graph = embed(captured()), captured()
    cuda("cuGraphNodeSetParams", node, describe(CHILD, graph))()
    cuda("cuGraphDestroy", graph)()
    eventually(lambda: not watches[0].graph_alive())
    return instantiate(parent)


def in_place_of_a_clones_child():
    parent, _ = embed(captured())
    clone, graph = made_by("cuGraphClone", parent), captured()
    cuda("cuGraphDestroy", parent)()
    cuda("cuGraphNodeSetParams", only_node_of(clone), describe(CHILD, graph))()
    cuda("cuGraphDestroy", graph)()
    eventually(lambda: not watches[0].graph_alive())
    return instantiate(clone)


def conditional_body():
    parent, context = made_by("cuGraphCreate", 0), made_by("cuCtxGetCurrent")
    always = made_by("cuGraphConditionalHandleCreate", parent, context, 1, 1)
    one_body = 1 << 32
    description = describe(CONDITIONAL, always, one_body, 0, context)
    made_by("cuGraphAddNode_v2", parent, None, None, 0, description)
    body = ctypes.c_uint64.from_address(struct.unpack_from("Q", description, 32)[0]).value
    cuda("cuStreamBeginCaptureToGraph", stream.handle, body, None, None, 0, 0)()
    write()
    watch()
    cuda("cuStreamEndCapture", stream.handle, ctypes.byref(ctypes.c_uint64()))()
    return instantiate(parent)


def child_of_an_executable(call="cuGraphExecChildGraphNodeSetParams", wrap=lambda graph: graph):
    parent, node = embed(captured())
    executable = made_by("cuGraphInstantiateWithFlags", parent, 0)
    for _ in range(2):
        graph = captured()
        cuda(call, executable, node, wrap(graph))()
        cuda("cuGraphDestroy", graph)()
        cuda("cuGraphLaunch", executable, stream.handle)()
    cuda("cuGraphDestroy", parent)()
    wait_for_all()
    eventually(lambda: not watches[1].graph_alive())
    return executable


def described_for_an_executable():
    return child_of_an_executable("cuGraphExecNodeSetParams", lambda graph: describe(CHILD, graph))


executable = globals()[sys.argv[1]]()
# CUDA waits for the launches of a graph with a conditional node before it destroys it.
destroy_waits = sys.argv[1] == "conditional_body"
replay_behind_a_hold(executable, lives=watches[-1].graph_alive, destroy_waits=destroy_waits)
eventually(lambda: not any(each.graph_alive() for each in watches))
print("done")
