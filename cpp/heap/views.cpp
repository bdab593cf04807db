#include "heap/views.hpp"

#include <utility>

#include "base/error.hpp"

namespace gpuheap {

View& Views::acquire(std::vector<Span> homes) {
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

  auto& [key, view] = *cache_.try_emplace(std::move(homes)).first;
  view.span = span;
  view.homes = &key;
  view.pages = pages.size();
  return view;
}

void Views::release(View& view, Lane& lane, Epoch epoch) {
  view.lane = &lane;
  view.epoch = epoch;
  view.idle_place = idle_.insert(idle_.end(), &view);
  ++lane.references;
  idle_pages_ += view.pages;
}

void Views::leave_idle(View& view) {
  --view.lane->references;
  view.lane = nullptr;
  idle_.erase(view.idle_place);
  idle_pages_ -= view.pages;
}

bool Views::over_bound() const {
  return idle_.size() >= kMostIdleViews || idle_pages_ >= kMostIdlePages;
}

// Work queued before the free may still use the view's addresses, and unmapping does not wait.
bool Views::unused(const View& view) { return view.epoch <= Timeline::horizon(*view.lane); }

// Views that a stream still uses stay, over the bound if need be: an allocation must not wait.
void Views::evict() {
  timeline_.poll(nullptr, Timeline::Reach::Device);
  for (auto next = idle_.begin(); next != idle_.end() && over_bound();) {
    View& view = **next++;
    if (unused(view)) drop(view);
  }
}

void Views::drop_views_of(std::span<const Span> doomed) {
  const auto is_doomed = [&](Span home) {
    const auto next = std::ranges::upper_bound(doomed, home.begin, {}, &Span::end);
    return next != doomed.end() && next->overlaps(home);
  };
  for (auto next = idle_.begin(); next != idle_.end();) {
    View& view = **next++;
    if (std::ranges::any_of(*view.homes, is_doomed)) drop(view);
  }
}

void Views::settle() {
  Lane& settled = timeline_.device_lane();
  for (View* view : idle_) {
    if (!unused(*view)) continue;
    --std::exchange(view->lane, &settled)->references;
    ++settled.references;
    view->epoch = kClean;
  }
}

void Views::drop_unused() {
  for (auto next = idle_.begin(); next != idle_.end();) {
    View& view = **next++;
    if (unused(view)) drop(view);
  }
}

void Views::drop_all() {
  while (!cache_.empty()) {
    View& view = cache_.begin()->second;
    leftovers_.give_back([this, span = view.span] { driver_.memory().unmap(span); });
    forget_unmapped(view);
  }
}

void Views::drop(View& view) {
  driver_.memory().unmap(view.span);
  forget_unmapped(view);
}

void Views::forget_unmapped(View& view) {
  give_back(view.span);
  ledger_.mapped(view.pages);
  if (view.lane != nullptr) leave_idle(view);
  cache_.erase(cache_.find(*view.homes));
}

void Views::give_back(Span addresses) {
  leftovers_.give_back([this, addresses] { driver_.memory().unreserve(addresses); });
}

}  // namespace gpuheap
