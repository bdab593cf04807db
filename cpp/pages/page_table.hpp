#pragma once

#include <map>
#include <vector>

#include "driver/memory.hpp"
#include "pages/region.hpp"

namespace gpuheap {

// Physical pages, each at the one home address that it keeps for life. This is bookkeeping only.
class PageTable {
 public:
  struct Entry : Page {
    Region region;
  };

  void add(Address home, const Entry& page) { pages_[home] = page; }
  Entry remove(Address home) { return pages_.extract(home).mapped(); }

  // The page boundaries at or around an address that a page covers or ends at.
  [[nodiscard]] Address floor(Address address) const;
  [[nodiscard]] Address ceiling(Address address) const;
  [[nodiscard]] bool splits_a_page(Address any_address) const;

  [[nodiscard]] std::size_t count() const { return pages_.size(); }
  [[nodiscard]] std::vector<Page> pages_in(std::span<const Span> spans) const;
  [[nodiscard]] std::size_t bytes_in(Span span) const;
  // The stretches of `span` that have pages, and those that have none.
  [[nodiscard]] std::vector<Span> committed(Span span) const;
  [[nodiscard]] std::vector<Span> uncommitted(Span span) const;

 private:
  [[nodiscard]] Span page_from(Address address) const;

  std::map<Address, Entry> pages_;
};

}  // namespace gpuheap
