#pragma once

// The graphs inside a graph: its children, and the bodies of its conditional nodes.

#include "driver/cuda/graph_ties.hpp"

namespace gpuheap::shim {

// Few programs nest graphs, so no graph is searched until one of these has been called.
void expect_children();
void note_bodies(CUgraph parent, CUgraphNode node, Graphs bodies);  // CUDA tells of them only once.
void forget_bodies_in(CUgraph parent);

CUgraph child_of(CUgraphNode node);  // Null if it has none.

// The graph itself and those inside it, at any depth. Empty for a null graph.
Graphs family_of(CUgraph graph);
bool has_memory_nodes(const Graphs& graphs);

}  // namespace gpuheap::shim
