#pragma once

// The system's pages under NumPy's arrays, which are private and anonymous. The heap counts what a
// card would hold. These calls keep what the process really uses near to what `malloc` would.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "base/units.hpp"

namespace gpuheap::bindings::array_pages {

inline constexpr std::size_t kWorthASystemCall = 32 * KiB;
inline constexpr std::size_t kWorthHugePages = 4 * MiB;  // NumPy's own choice too.
// These two are the bounds of glibc's `malloc`.
inline constexpr std::size_t kLargestWarmBlock = 32 * MiB;
inline constexpr std::size_t kMostWarmBytes = 64 * MiB;
inline constexpr int kLeaveMapped = 4;  // MREMAP_DONTUNMAP, which older headers lack.

inline std::size_t page_size() { return getpagesize(); }

inline Span whole_pages(void* data, std::size_t nbytes) {
  const Address begin = round_up(address_of(data), page_size());
  return {begin, std::max(begin, round_down(address_of(data) + nbytes, page_size()))};
}

inline bool advise(Span pages, int advice) {
  return madvise(pointer_to(pages.begin), pages.size(), advice) == 0;
}

inline bool map_afresh(Span pages) {
  return mmap(pointer_to(pages.begin), pages.size(), PROT_READ | PROT_WRITE,
              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0) != MAP_FAILED;
}

inline bool all_resident(Span pages) {
  std::array<unsigned char, 1024> states{};
  for (Address at = pages.begin; at < pages.end; at += states.size() * page_size()) {
    const std::size_t count = std::min(states.size(), (pages.end - at) / page_size());
    if (mincore(pointer_to(at), count * page_size(), states.data()) != 0) return false;
    const auto absent = [](unsigned char state) { return (state & 1) == 0; };
    if (std::any_of(states.begin(), states.begin() + count, absent)) return false;
  }
  return true;
}

// Reading an untouched page costs no memory, and writing to it does.
inline void copy_where_different(char* to, const char* from, std::size_t nbytes) {
  for (std::size_t done = 0; done < nbytes; done += page_size()) {
    const std::size_t step = std::min(page_size(), nbytes - done);
    if (std::memcmp(to + done, from + done, step) != 0) std::memcpy(to + done, from + done, step);
  }
}

inline void clear_part_of_page(Span bytes) {
  char* begin = static_cast<char*>(pointer_to(bytes.begin));
  if (std::any_of(begin, begin + bytes.size(), [](char byte) { return byte != 0; })) {
    std::memset(begin, 0, bytes.size());
  }
}

// The pages go by way of a spare address. A direct move that grows would leave a hole in the heap's
// addresses, where another thread's `mmap` could land. Growing in the move keeps the array in one
// mapping, which is what the next move needs.
inline bool move_pages(Span from, Span to) {
  void* spare = mremap(pointer_to(from.begin), from.size(), from.size(),
                       MREMAP_MAYMOVE | kLeaveMapped, nullptr);
  if (spare == MAP_FAILED) return false;
  if (mremap(spare, from.size(), to.size(), MREMAP_MAYMOVE | MREMAP_FIXED, pointer_to(to.begin)) ==
      MAP_FAILED) {
    map_afresh(to);
    std::memcpy(pointer_to(to.begin), spare, from.size());
    munmap(spare, from.size());
  }
  return true;
}

inline void prefer_huge(void* data, std::size_t nbytes) {
  if (nbytes >= kWorthHugePages) advise(whole_pages(data, nbytes), MADV_HUGEPAGE);
}

// Zeroes the bytes. Pages that cost no memory so far still cost none.
inline void clear(void* data, std::size_t nbytes) {
  const Span pages = whole_pages(data, nbytes);
  if (nbytes < kWorthASystemCall || pages.size() == 0 || all_resident(pages) ||
      !advise(pages, MADV_DONTNEED)) {
    std::memset(data, 0, nbytes);
    return;
  }
  clear_part_of_page({address_of(data), pages.begin});
  clear_part_of_page({pages.end, address_of(data) + nbytes});
}

// Gives the pages back to the system.
inline void release(void* data, std::size_t nbytes) {
  advise(whole_pages(data, nbytes), MADV_DONTNEED);
}

// Like `release`. It also undoes the division of mappings that `move` leaves behind.
inline void renew(void* data, std::size_t nbytes) { map_afresh(whole_pages(data, nbytes)); }

// Brings an array's content to a new block without copying it, where the system can do that. The
// old block's content is lost. The new one is aligned to `page_size()`, and must end in `renew`.
inline void move(void* from, std::size_t from_bytes, void* to, std::size_t to_bytes) {
  const std::size_t kept = std::min(from_bytes, to_bytes);
  const Span source = whole_pages(from, kept);
  const bool moved =
      source.begin == address_of(from) && move_pages(source, whole_pages(to, to_bytes));
  if (!moved) renew(to, to_bytes);
  const std::size_t done = moved ? source.size() : 0;
  copy_where_different(static_cast<char*>(to) + done, static_cast<char*>(from) + done, kept - done);
}

// Decides which freed blocks keep their pages, so that a loop's temporaries do not fault them in at
// every turn. It is decided at the free, since afterwards the memory may be somebody else's.
class WarmBlocks {
 public:
  // The heap gives a request the best fit, which tends to be what was freed last.
  void allocated(std::size_t nbytes) {
    if (nbytes < kWorthASystemCall) return;
    warm_bytes_ -= std::min(warm_bytes_, nbytes);
  }

  // A block that is larger than all before it is most likely an array that grows, and nothing of
  // its size will be asked for again.
  bool admit(std::size_t nbytes) {
    if (nbytes < kWorthASystemCall) return true;
    if (nbytes >= kLargestWarmBlock) return false;
    if (nbytes > largest_freed_) {
      largest_freed_ = nbytes;
      return false;
    }
    if (warm_bytes_ + nbytes > kMostWarmBytes) return false;
    warm_bytes_ += nbytes;
    return true;
  }

  // A stitched block's pages are memory of their own, which no other block reuses, and the heap
  // caches thousands of them. So a few stay warm, of those that have come back in the same place.
  bool admit_stitched(Span block) {
    if (std::ranges::count(warm_stitched_, block) > 0) return true;
    if (std::ranges::count(lately_stitched_, block) == 0) {
      lately_stitched_[stitched_frees_++ % lately_stitched_.size()] = block;
      return false;
    }
    if (block.size() >= kLargestWarmBlock || warm_stitched_bytes_ + block.size() > kMostWarmBytes)
      return false;
    warm_stitched_.push_back(block);
    warm_stitched_bytes_ += block.size();
    return true;
  }

 private:
  std::size_t largest_freed_ = 0;
  std::size_t warm_bytes_ = 0;  // An estimate.
  std::array<Span, 16> lately_stitched_{};
  std::size_t stitched_frees_ = 0;
  std::vector<Span> warm_stitched_;
  std::size_t warm_stitched_bytes_ = 0;
};

}  // namespace gpuheap::bindings::array_pages
