#include "pages/page_store.hpp"

#include "base/calling_thread.hpp"

namespace gpuheap {
namespace {

std::atomic<std::uint64_t> last_serial{0};  // One count serves all the heaps of the process.

// The last key of `spans` that begins at or before `address`, or the end.
auto at_or_before(const auto& spans, Address address) {
  const auto after = spans.upper_bound({address, ~Address{0}});
  return after == spans.begin() ? spans.end() : std::prev(after);
}

}  // namespace

Span PageStore::reserve(std::size_t size, Owner owner) {
  const Address address = driver_.memory().reserve(size);
  return reservations_.emplace(Span{address, address + size}, owner).first->first;
}

void PageStore::unreserve(Span reservation) {
  for (const Span stretch : table_.committed(reservation)) {
    pending_.give_back([this, stretch] { driver_.memory().unmap(stretch); });
    release_unmapped(stretch);
  }
  pending_.give_back([this, reservation] { driver_.memory().unreserve(reservation); });
  reservations_.erase(reservation);
}

bool PageStore::commit(Span span, std::size_t page_size, Region region) {
  // Finding out page by page would take, for a moment, all that other processes have left.
  constexpr std::size_t kWorthAsking = 256 * MiB;
  if (span.size() >= kWorthAsking && span.size() > driver_.memory().free_bytes()) return false;

  std::vector<Page> created;
  Rollback release_created([&] {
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
  release_created.dismiss();

  for (Address at = span.begin; const Page& page : created) {
    table_.add(at, {page, region});
    ledger_.took({{at, at + page.size}, region});
    at += page.size;
  }
  return true;
}

void PageStore::release(Span whole_pages) {
  aliases_.drop_showing({&whole_pages, 1});
  driver_.memory().unmap(whole_pages);
  release_unmapped(whole_pages);
}

void PageStore::release_unmapped(Span whole_pages) {
  for (Address at = whole_pages.begin; at < whole_pages.end;) {
    const PageTable::Entry page = table_.remove(at);
    ledger_.gave_back({{at, at + page.size}, page.region});
    receivers_.erase(page.serial);
    give_back(page);
    at += page.size;
  }
}

void PageStore::give_back(const Page& page) {
  pending_.give_back([this, page] { driver_.memory().release_page(page); });
}

ExportedPage PageStore::export_page(const Page& page, pid_t receiver) {
  receivers_[page.serial].insert(receiver);
  return driver_.memory().export_page(page);
}

std::set<pid_t> PageStore::receivers_of(const Page& page) const {
  const auto found = receivers_.find(page.serial);
  return found == receivers_.end() ? std::set<pid_t>{} : found->second;
}

std::optional<Span> PageStore::add_segment(std::size_t size, Region region) {
  const std::optional<Address> address = driver_.memory().allocate_segment(size);
  if (!address) return std::nullopt;
  const Span span{*address, *address + size};
  segments_[span] = region;
  ledger_.took({span, region});
  return span;
}

void PageStore::release_segments(const std::vector<Span>& segments, const Unlocked& unlocked,
                                 const std::function<void(Segment)>& keep) {
  // They leave the books first, since the driver may give their addresses to another thread.
  std::vector<Segment> leaving;
  for (const Span span : segments) {
    leaving.push_back({span, segments_.extract(span).mapped()});
    ledger_.announce(leaving.back(), /*taken=*/false);
    segments_on_their_way_ += span.size();
  }
  std::set<Span> freed;
  std::exception_ptr failure;
  unlocked([&, &driver = driver_] {
    const Waiting waiting;
    for (const Span span : segments) {
      try {
        driver.captures().unless_open([&] {
          driver.memory().free_segment(span);
          return freed.insert(span).second;
        });
      } catch (const Error&) {
        failure = std::current_exception();
      }
    }
  });
  for (const Segment& segment : leaving) {
    segments_on_their_way_ -= segment.span.size();
    if (freed.contains(segment.span)) {
      ledger_.count_release(segment.span.size());
    } else {
      segments_[segment.span] = segment.region;
      ledger_.announce(segment, /*taken=*/true);
      keep(segment);
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void PageStore::release_all() {
  aliases_.drop_all();
  while (!reservations_.empty()) unreserve(reservations_.begin()->first);
  for (const auto& [span, region] : std::exchange(segments_, {})) {
    pending_.give_back([this, span = span] { driver_.memory().free_segment(span); });
    ledger_.gave_back({span, region});
  }
  pending_.retry();
  pending_.require_none();
}

std::optional<Span> PageStore::reservation_around(Span span, Owner owner) const {
  const auto found = at_or_before(reservations_, span.begin);
  const bool holds =
      found != reservations_.end() && found->second == owner && span.end <= found->first.end;
  return holds ? std::optional(found->first) : std::nullopt;
}

bool PageStore::covers(Address address) const {
  const auto is_in = [&](const auto& spans) {
    const auto found = at_or_before(spans, address);
    return found != spans.end() && found->first.contains(address);
  };
  return is_in(reservations_) || is_in(segments_) || aliases_.covers(address);
}

std::size_t PageStore::held_bytes() const {
  std::size_t sum = segments_on_their_way_ + table_.bytes_in({0, ~Address{0}});
  for (const auto& [span, region] : segments_) sum += span.size();
  return sum;
}

std::size_t PageStore::held_outside_pools() const {
  std::size_t sum = 0;
  for (const auto& [span, owner] : reservations_) {
    if (owner != Owner::Pool) sum += table_.bytes_in(span);
  }
  return sum;
}

}  // namespace gpuheap
