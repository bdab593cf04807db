#pragma once

// To watch is to tell the observer of every library's calls to the CUDA driver, through CUPTI's
// callbacks. CUPTI is opened at run time, and the build needs none of its headers.

#include <string>

namespace gpuheap {

// Throws the cause if calls cannot be watched: CUPTI takes one subscriber, and a profiler may have
// come first. Calls of these two functions must not overlap.
void watch_cuda_calls(const std::string& cupti_path);
void stop_watching_cuda_calls();

}  // namespace gpuheap
