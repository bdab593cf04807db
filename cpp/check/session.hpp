#pragma once

// The checkers of this process, one a driver. A forked child starts with new ones.

#include "check/checker.hpp"

namespace gpuheap::check {

// A process calls one of these two, once, and it stays in effect until the process ends.
void start(const Options& options, SweeperSource sweeper_of);
// Checks nothing, and takes each block from the driver so that compute-sanitizer can see it. That
// tool then knows each block's bounds to the byte or, with `new_addresses`, which blocks are freed.
void start_unpooled(bool new_addresses);

// Starts what the environment asks for, unless something has started. It is cheap after the first
// call, and comes before each allocation that Python may know nothing of.
void start_if_asked();
// Tests the device's blocks, and forgets all that goes with its context. It comes before the blocks
// of that context are freed.
void before_context_ends(Driver& driver);

Checker* checker(DriverKind kind);  // Null before `start`.

}  // namespace gpuheap::check
