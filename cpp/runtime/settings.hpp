#pragma once

#include "heap/heap.hpp"

namespace gpuheap {

// GPUHEAP_LIMIT and GPUHEAP_STITCH, for a program with no Python in it. They read as they do in
// gpuheap/_base/settings.py.
HeapOptions options_from_environment();

}  // namespace gpuheap
