#pragma once

// The checkers of this process, one a driver. A forked child starts with new ones.

#include "check/checker.hpp"

namespace gpuheap::check {

// Either lasts for the life of the process, and only one can be called, once.
void start(const Options& options, SweeperSource sweeper_of);
// No checks, and no pool to hide anything from compute-sanitizer: each block is the driver's own.
// It knows their bounds to the byte, or with `new_addresses` knows each one that was freed.
void start_unpooled(bool new_addresses);

Checker* checker(DriverKind kind);  // Null before `start`.

}  // namespace gpuheap::check
