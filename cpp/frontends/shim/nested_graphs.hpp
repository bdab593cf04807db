#pragma once

// The graphs inside a graph: its children, and the bodies of its conditional nodes.

#include "driver/cuda/graph_ties.hpp"

namespace gpuheap::shim {

// Few programs nest graphs, so behind the shim none is searched until one of these is called.
void expect_children();
void note_bodies(CUgraph parent, CUgraphNode node, Graphs bodies);  // CUDA tells of them only once.
void forget_bodies_in(CUgraph parent);

CUgraph child_of(CUgraphNode node);  // Null if it has none.

// The graph itself and those inside it, at any depth. Empty for a null graph.
Graphs family_of(CUgraph graph);
bool has_node(const Graphs& graphs, std::initializer_list<CUgraphNodeType> of_a_type);

// The graph within `copy` for each graph within `source`, as far as CUDA tells.
std::map<CUgraph, CUgraph> twins_of(CUgraph source, CUgraph copy);

}  // namespace gpuheap::shim
