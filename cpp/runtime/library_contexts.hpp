#pragma once

#include "driver/driver.hpp"

namespace gpuheap {

// Whether a library may allocate from the heaps under the calling thread's context. A separate
// context may be destroyed at any time, with its memory, and no other thread can safely fence it.
// The library's own allocator serves there, and the user is told so once.
bool serves_current_context(Driver& driver) noexcept;

}  // namespace gpuheap
