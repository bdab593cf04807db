#pragma once

// The system's pages under NumPy's arrays, which are private and anonymous. The heap counts what a
// card would hold. These calls keep what the process really uses near to what `malloc` would.

#include <array>
#include <vector>

#include "base/units.hpp"

namespace gpuheap::bindings::array_pages {

void prefer_huge(void* data, std::size_t nbytes);

// Zeroes the bytes. Pages that cost no memory so far still cost none.
void clear(void* data, std::size_t nbytes);

// Gives the pages back to the system.
void release(void* data, std::size_t nbytes);

// Brings an array's content to a new block without copying it, where the system can do that. The
// old block's content is lost. The new one is aligned to `page_size()`, and must end in `renew`.
void move(void* from, std::size_t from_bytes, void* to, std::size_t to_bytes);

// Like `release`. It also undoes the division of mappings that `move` leaves behind.
void renew(void* data, std::size_t nbytes);

std::size_t page_size();

// Decides which freed blocks keep their pages, so that a loop's temporaries do not fault them in at
// every turn. It is decided at the free, since afterwards the memory may be somebody else's.
class WarmBlocks {
 public:
  void allocated(std::size_t nbytes);
  bool admit(std::size_t nbytes);
  bool admit_stitched(Span block);

 private:
  std::size_t largest_freed_ = 0;
  std::size_t warm_bytes_ = 0;  // An estimate.
  std::array<Span, 16> lately_stitched_{};
  std::size_t stitched_frees_ = 0;
  std::vector<Span> warm_stitched_;
  std::size_t warm_stitched_bytes_ = 0;
};

}  // namespace gpuheap::bindings::array_pages
