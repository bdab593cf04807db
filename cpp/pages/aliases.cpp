#include "pages/aliases.hpp"

#include <utility>

#include "base/error.hpp"

namespace gpuheap {

Alias& Aliases::acquire(std::vector<Span> homes) {
  if (const auto cached = cache_.find(homes); cached != cache_.end()) {
    leave_idle(cached->second);
    return cached->second;
  }
  if (over_bound()) evict();

  const std::vector<Page> pages = pages_.pages_in(homes);
  std::size_t size = 0;
  for (const Span home : homes) size += home.size();
  const Address address = driver_.memory().reserve(size);
  const Span span{address, address + size};
  Rollback unreserve([&] { give_back(span); });
  driver_.memory().map(address, pages);
  unreserve.dismiss();
  ledger_.mapped(pages.size());

  auto& [key, alias] = *cache_.try_emplace(std::move(homes)).first;
  alias.span = span;
  alias.homes = &key;
  alias.pages = pages.size();
  return alias;
}

void Aliases::release(Alias& alias, StreamState& stream, Epoch epoch) {
  alias.stream = &stream;
  alias.epoch = epoch;
  alias.idle_place = idle_.insert(idle_.end(), &alias);
  ++stream.references;
  idle_pages_ += alias.pages;
}

void Aliases::leave_idle(Alias& alias) {
  --alias.stream->references;
  alias.stream = nullptr;
  idle_.erase(alias.idle_place);
  idle_pages_ -= alias.pages;
}

bool Aliases::over_bound(std::size_t times) const {
  return idle_.size() >= times * kMostIdleAliases || idle_pages_ >= times * kMostIdlePages;
}

// Work queued before the free may still use the alias's addresses, and unmapping does not wait.
bool Aliases::unused(const Alias& alias) { return alias.epoch <= alias.stream->horizon(); }

// Aliases that a stream still uses stay, over the bound if need be: an allocation must not wait.
void Aliases::evict() {
  // Where fences over the device are avoided, one is risked only far beyond the bound.
  constexpr std::size_t kFarBeyond = 8;
  using enum Timeline::Reach;
  timeline_.poll(nullptr, over_bound(kFarBeyond) ? Device : InsteadOfGrowth);
  for (auto next = idle_.begin(); next != idle_.end() && over_bound();) {
    Alias& alias = **next++;
    if (unused(alias)) drop(alias);
  }
}

void Aliases::drop_showing(std::span<const Span> doomed) {
  const auto is_doomed = [&](Span home) {
    const auto next = std::ranges::upper_bound(doomed, home.begin, {}, &Span::end);
    return next != doomed.end() && next->overlaps(home);
  };
  for (auto next = idle_.begin(); next != idle_.end();) {
    Alias& alias = **next++;
    if (std::ranges::any_of(*alias.homes, is_doomed)) drop(alias);
  }
}

void Aliases::settle() {
  StreamState& settled = timeline_.device();
  for (Alias* alias : idle_) {
    if (!unused(*alias)) continue;
    --std::exchange(alias->stream, &settled)->references;
    ++settled.references;
    alias->epoch = kClean;
  }
}

void Aliases::drop_unused() {
  for (auto next = idle_.begin(); next != idle_.end();) {
    Alias& alias = **next++;
    if (unused(alias)) drop(alias);
  }
}

void Aliases::drop_all() {
  while (!cache_.empty()) {
    Alias& alias = cache_.begin()->second;
    pending_.give_back([this, span = alias.span] { driver_.memory().unmap(span); });
    forget_unmapped(alias);
  }
}

void Aliases::drop(Alias& alias) {
  driver_.memory().unmap(alias.span);
  forget_unmapped(alias);
}

void Aliases::forget_unmapped(Alias& alias) {
  give_back(alias.span);
  ledger_.mapped(alias.pages);
  if (alias.stream != nullptr) leave_idle(alias);
  cache_.erase(cache_.find(*alias.homes));
}

void Aliases::give_back(Span addresses) {
  pending_.give_back([this, addresses] { driver_.memory().unreserve(addresses); });
}

}  // namespace gpuheap
