#pragma once

// The checkers of this process, one a driver. A forked child starts with new ones.

#include "check/checker.hpp"

namespace gpuheap::check {

// A process calls one of these two, once, and it stays in effect until the process ends.
void start(const Options& options, SweeperSource sweeper_of);
// Checks nothing, and takes each block from the driver so that compute-sanitizer can see it. That
// tool then knows each block's bounds to the byte or, with `new_addresses`, which blocks are freed.
void start_unpooled(bool new_addresses);

Checker* checker(DriverKind kind);  // Null before `start`.

}  // namespace gpuheap::check
