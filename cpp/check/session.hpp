#pragma once

// The checkers of this process, one a driver. A forked child starts with new ones.

#include "check/checker.hpp"
#include "check/cuda/tools.hpp"

namespace gpuheap::check {

// The first call of these three that starts something stays in effect until the process ends.
// `cuda_folders` is for `CudaTools`.
void start(const Options& options, const std::string& cuda_folders);
// Checks nothing, and takes each block from the driver so that compute-sanitizer can see it. That
// tool then knows each block's bounds to the byte or, with `new_addresses`, which blocks are freed.
void start_unpooled(bool new_addresses);
// Starts what `gpuheap check` or `run` has asked for in the environment. It is cheap after the
// first call, and comes before each allocation that Python may know nothing of.
void start_if_asked();

// Tests the device's blocks, and forgets them and all else that goes with its primary context. It
// comes before the blocks of that context are freed.
void before_context_ends(Driver& driver);
// Waits for the program's work, and tests every block. The `last` call also ends the checking.
void verify_all(bool last);

Checker* checker(DriverKind kind);  // Null before `start`.
CudaTools& cuda_tools();            // Only after `start`.

}  // namespace gpuheap::check
