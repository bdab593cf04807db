#include "heap/page_table.hpp"

#include <atomic>

#include "base/error.hpp"

namespace gpuheap {
namespace {

std::atomic<std::uint64_t> last_serial{0};  // One count serves all the heaps of the process.

}  // namespace

bool PageTable::commit(Span span, std::size_t page_size, Arena arena) {
  // Finding out page by page would take, for a moment, all that other processes have left.
  constexpr std::size_t kWorthAsking = 256 * MiB;
  if (span.size() >= kWorthAsking && span.size() > driver_.memory().free_bytes()) return false;

  std::vector<Page> created;
  Rollback release_all([&] {
    for (const Page& page : created) give_back(page);
  });
  for (Address at = span.begin; at < span.end; at += created.back().size) {
    // Boundaries fall on multiples of the page size, where those of round-sized blocks do too.
    const Address boundary = std::min(round_down(at, page_size) + page_size, span.end);
    const std::optional<Page> page = driver_.memory().create_page(boundary - at);
    if (!page) return false;
    created.push_back({page->handle, page->size, ++last_serial});
  }
  driver_.memory().map(span.begin, created);
  release_all.dismiss();

  for (Address at = span.begin; const Page& page : created) {
    pages_[at] = {page, arena};
    ledger_.took({at, at + page.size}, arena);
    at += page.size;
  }
  return true;
}

void PageTable::release(Span whole_pages) {
  driver_.memory().unmap(whole_pages);
  release_unmapped(whole_pages);
}

void PageTable::release_range(Span reservation) {
  for (const Span stretch : committed(reservation)) {
    leftovers_.give_back([this, stretch] { driver_.memory().unmap(stretch); });
    release_unmapped(stretch);
  }
  leftovers_.give_back([this, reservation] { driver_.memory().unreserve(reservation); });
}

void PageTable::release_unmapped(Span whole_pages) {
  for (Address at = whole_pages.begin; at < whole_pages.end;) {
    const HeldPage page = pages_.extract(at).mapped();
    ledger_.gave_back({at, at + page.size}, page.arena);
    give_back(page);
    at += page.size;
  }
}

void PageTable::give_back(Page page) {
  leftovers_.give_back([this, page] { driver_.memory().release_page(page); });
}

bool PageTable::splits_a_page(Address any_address) const {
  return !pages_.empty() && pages_.begin()->first < any_address &&
         page_from(any_address - 1).end > any_address;
}

Span PageTable::page_from(Address address) const {
  const auto& [begin, page] = *std::prev(pages_.upper_bound(address));
  return {begin, begin + page.size};
}

Address PageTable::floor(Address address) const {
  const Span page = page_from(address);
  return address == page.end ? address : page.begin;
}

Address PageTable::ceiling(Address address) const {
  const Span page = page_from(address);
  return address == page.begin ? address : page.end;
}

std::vector<Page> PageTable::pages_in(std::span<const Span> spans) const {
  std::vector<Page> found;
  for (const Span span : spans) {
    for (auto at = pages_.lower_bound(span.begin); at != pages_.end() && at->first < span.end;
         ++at) {
      found.push_back(at->second);
    }
  }
  return found;
}

std::vector<Span> PageTable::committed(Span span) const {
  std::vector<Span> stretches;
  for (auto at = pages_.lower_bound(span.begin); at != pages_.end() && at->first < span.end; ++at) {
    if (stretches.empty() || stretches.back().end != at->first) {
      stretches.push_back({at->first, at->first});
    }
    stretches.back().end += at->second.size;
  }
  return stretches;
}

std::vector<Span> PageTable::uncommitted(Span span) const {
  std::vector<Span> gaps;
  for (const Span stretch : committed(span)) {
    if (span.begin < stretch.begin) gaps.push_back({span.begin, stretch.begin});
    span.begin = stretch.end;
  }
  if (span.begin < span.end) gaps.push_back(span);
  return gaps;
}

}  // namespace gpuheap
