#pragma once

#include "record/stacks.hpp"

namespace gpuheap {

// The calling thread's stack in a process with no Python. A call is only a module's path and an
// offset in it, from which gpuheap/_base/native_frames.py makes a file, a line and a function.
StackId native_stack();

}  // namespace gpuheap
