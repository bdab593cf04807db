#pragma once

#include "base/units.hpp"

namespace gpuheap {

enum class NextReader : std::uint8_t { Host, Device };

// `memcpy` by several threads, since one core moves a fraction of what the bus to a GPU can.
// Helpers start when they are needed, and end after a second without work.
void copy_in_parallel(Address to, Address from, std::size_t nbytes, NextReader reader);

// Wakes the helpers for a copy that will follow soon. Called only with it, they come too late.
void wake_copy_threads_for(std::size_t nbytes, NextReader reader);

}  // namespace gpuheap
