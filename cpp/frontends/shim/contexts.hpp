#pragma once

#include "frontends/shim/gpu.hpp"

namespace gpuheap::shim {

// As cudaFree: returns when no work can touch the block. No capture may be open.
CUresult free_and_wait(Gpu& gpu, Address block);
// Waits for the same devices, at the cost of an event. False if it could not. No capture can begin
// during the other wait, and the work may be waiting for one, so this takes the bulk of the time.
bool wait_by_fences(Gpu& gpu);

// Waits for all of a context's work, and leaves its captures valid.
CUresult wait_during_capture(CUcontext context);
// Waits in that way, so that the heap can give up what has been freed so far.
void catch_up_during_capture(Gpu& gpu);

}  // namespace gpuheap::shim
