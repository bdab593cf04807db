#pragma once

// Copies from and to pageable memory, in chunks that pass through pinned memory: threads fill or
// empty one chunk while the device moves another. Only the calling thread talks to the driver,
// because no other could name its per-thread stream.
//
// A transfer never waits for another stream. If stalled ones hold all the staging memory, it goes
// at the pace of the driver's own copy.

#include "pinned/pinned_heap.hpp"

namespace gpuheap {

// The host's side has no gaps. An upload returns when the source has been read, and a download
// when it is complete.
void upload_staged(Driver& device, const Rows& to, Address from, StreamHandle stream);
void download_staged(Address to, Driver& device, const Rows& from, StreamHandle stream);
// By the driver's own copy, which is the quickest into pinned memory.
void download_directly(Address to, Driver& device, const Rows& from, StreamHandle stream);

}  // namespace gpuheap
