// Private ranges: addresses whose owner decides which of them have pages.

#include <bit>

#include "base/error.hpp"
#include "heap/heap.hpp"

namespace gpuheap {
namespace {

void require_private(const Allocator& allocator, Span span) {
  const auto after = allocator.private_ranges.upper_bound({span.begin, kUnlimited});
  if (after == allocator.private_ranges.begin() || span.end > std::prev(after)->end ||
      span.begin >= span.end || (span.begin | span.end) % kGranule != 0) {
    throw InvalidArgument("The span at " + format_address(span.begin) +
                          " must lie in one private range, in whole multiples of 2 MiB.");
  }
}

// A page is committed and released whole, so a span may not end inside one.
void require_whole_pages(const Allocator& allocator, Span span) {
  require_private(allocator, span);
  if (allocator.pages.splits_a_page(span.begin) || allocator.pages.splits_a_page(span.end)) {
    throw InvalidArgument("The span at " + format_address(span.begin) + " divides a page.");
  }
}

}  // namespace

Span Heap::reserve_private(std::size_t size) {
  if (!driver_.info().virtual_memory) {
    throw Error("Private ranges need the virtual-memory calls, which this device lacks.");
  }
  if (size == 0 || size > kUnlimited) {
    throw InvalidArgument("A private range takes from 1 to 2**62 bytes.");
  }
  HostFunction::forbid("reserve addresses");
  const std::lock_guard guard(lock_);
  Allocator& allocator = open_allocator();
  const std::size_t reserved = round_up(size, kGranule);
  const Address address = driver_.memory().reserve(reserved);
  return *allocator.private_ranges.insert({address, address + reserved}).first;
}

void Heap::commit_private(Span span, std::size_t page_size) {
  if (page_size < kGranule || !std::has_single_bit(page_size)) {
    throw InvalidArgument("A page size must be a power of two of at least 2 MiB.");
  }
  HostFunction::forbid("commit pages");
  Request request{};
  const Attempt commit_gaps = [&] {
    Allocator& allocator = open_allocator();
    require_whole_pages(allocator, span);
    const std::vector<Span> gaps = allocator.pages.uncommitted(span);
    request.nbytes = 0;
    for (const Span gap : gaps) request.nbytes += gap.size();
    return request.nbytes <= allocator.ledger.room(kUnlimited) &&
           std::ranges::all_of(gaps,
                               [&](Span gap) { return allocator.pages.commit(gap, page_size); });
  };
  Lock lock(lock_);
  if (commit_gaps() || relieve(lock, request, /*needs_new_pages=*/true, commit_gaps)) return;
  lock.unlock();
  throw OutOfMemory(explain_shortage(request.nbytes, state_shortage(request.nbytes)));
}

void Heap::release_private(Span span) {
  HostFunction::forbid("release pages");
  Lock lock(lock_);
  wait_for_device(lock);
  require_whole_pages(*allocator_, span);
  PageTable& pages = allocator_->pages;
  for (const Span stretch : pages.committed(span)) pages.release(stretch);
}

void Heap::unreserve_private(Span range) {
  HostFunction::forbid("release pages");
  Lock lock(lock_);
  wait_for_device(lock);
  if (!allocator_->private_ranges.contains(range)) {
    throw InvalidArgument("No private range is reserved at " + format_address(range.begin) + ".");
  }
  allocator_->pages.release_range(range);
  allocator_->private_ranges.erase(range);
}

}  // namespace gpuheap
