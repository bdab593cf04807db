#pragma once

// Tells the observer of every library's calls to the CUDA driver, through CUPTI's callbacks. CUPTI
// is opened at run time, and the build needs none of its headers.

#include <string>

namespace gpuheap {

// Throws the cause if that cannot be done: CUPTI takes one subscriber, which a profiler may be.
// Calls of these two must not overlap.
void watch_cuda_calls(const std::string& cupti_path);
void stop_watching_cuda_calls();

}  // namespace gpuheap
