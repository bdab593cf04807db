#pragma once

// Keeps the ties of executable graphs, in CUDA's place. Only 28 launches of a graph with a user
// object fit into a stream's queue, where a thousand others do. A program that queues more before
// it releases the stream would hang.

#include <functional>

#include "driver/cuda/graph_ties.hpp"
#include "driver/streams.hpp"

namespace gpuheap::shim {

void follow_executable(CUgraphExec executable, const Graphs& made_from, const Ties& ties) noexcept;

// The ties that these three take away last until the launches that are queued by now are done.
void set_ties_of(CUgraphExec executable, const Graphs& updated_with, const Ties& ties) noexcept;
void set_ties_of_node(CUgraphExec executable, CUgraphNode node, const Ties& ties) noexcept;
CUresult destroy_with_ties(CUgraphExec executable, const std::function<CUresult()>& destroy);

CUresult launch_with_ties(CUgraphExec executable, StreamHandle stream,
                          const std::function<CUresult()>& launch);

// Returns the ties of those that end with the context. Their launches may run until it has ended.
Ties forget_executables_of(CUcontext ending, bool is_primary);

}  // namespace gpuheap::shim
