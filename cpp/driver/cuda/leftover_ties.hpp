#pragma once

// The ties of executable graphs that are destroyed or changed, which only queued launches need.

#include "driver/cuda/graph_ties.hpp"
#include "driver/cuda/last_launch.hpp"

namespace gpuheap {

// They end at once if there is no such launch.
void keep_until_over(Ties ties, std::shared_ptr<LastLaunch> launch) noexcept;

// It passes when the ties that are left over now have ended. Null if there are none.
// It takes no lock, so the caller may have a heap's.
std::unique_ptr<Fence> fence_leftover_ties();

// The caller keeps them until that context has ended.
Ties take_leftover_ties_of(CUcontext ending);

}  // namespace gpuheap
