#pragma once

// To watch is to tell the observer of every library's calls to the CUDA driver, through CUPTI's
// callbacks. CUPTI is opened at run time, and the build needs none of its headers.

namespace gpuheap {

// Throws the cause if calls cannot be watched: CUPTI takes one subscriber, and a profiler may have
// come first. Calls of these two functions must not overlap, and should not hold the GIL: CUPTI may
// wait for streams or callbacks that need it.
void watch_cuda_calls(void* cupti_library);
void stop_watching_cuda_calls();

}  // namespace gpuheap
