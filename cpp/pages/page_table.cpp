#include "pages/page_table.hpp"

namespace gpuheap {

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

std::size_t PageTable::bytes_in(Span span) const {
  std::size_t sum = 0;
  for (const Span stretch : committed(span)) sum += stretch.size();
  return sum;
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
