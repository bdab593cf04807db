#pragma once

#include <cuda.h>

#include <functional>

namespace gpuheap::shim {

// Repeats a call that finds the device full, after the heaps have given up their idle memory.
CUresult with_room(const std::function<CUresult()>& call);

// Gives the other processes of the job the time to release what they have freed. False if there are
// none, or if waiting has lately been in vain.
bool wait_for_other_processes();

}  // namespace gpuheap::shim
