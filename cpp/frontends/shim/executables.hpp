#pragma once

// Keeps the ties of executable graphs, in CUDA's place. Only 28 launches of a graph with a user
// object fit into a stream's queue, where a thousand others do. A program that queues more before
// it releases the stream would hang.

#include <functional>

#include "driver/cuda/graph_ties.hpp"
#include "driver/streams.hpp"

namespace gpuheap::shim {

// The ties that it had before last until its queued launches are done.
void set_ties_of(CUgraphExec executable, const Ties& ties) noexcept;

CUresult launch_with_ties(CUgraphExec executable, StreamHandle stream,
                          const std::function<CUresult()>& launch);

// Returns the ties of those that end with the context. Their launches may run until it has ended.
Ties forget_executables_of(CUcontext ending);

}  // namespace gpuheap::shim
