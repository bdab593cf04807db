// Allocating and freeing.

#include "check/checker.hpp"

#include "base/error.hpp"
#include "check/host/host_faults.hpp"
#include "driver/known_captures.hpp"

namespace gpuheap::check {
namespace {

using Keep = Quarantine::Keep;
using Stage = Checked::Stage;

bool may_grow_freely(const Stats& stats, std::size_t nbytes) {
  constexpr std::size_t kPercentOfPeak = 124;
  const std::size_t peak = std::max(stats.peak_live_bytes, stats.live_bytes + nbytes);
  return stats.held_bytes + nbytes <= peak / 100 * kPercentOfPeak;
}

}  // namespace

bool Checker::is_ready_for(Driver& driver, const Request& request) {
  const Unwatched own_calls;
  // Before any fence over the device: the heap may not know of this capture yet.
  const StreamRef& stream = request.stream;
  if (stream.driver_or(driver).streams().capture_id(stream.handle) != kNoCapture) return false;
  bool known = false;
  bool unable = false;
  const bool running = state_.run([&] {
    known = state_.sweeps.knows(driver);
    if (state_.kind == DriverKind::Host || state_.quarantine.due() || is_stalled()) {
      state_.quarantine.advance(Keep::WhatFits);
    }
    unable = unable_.contains(&driver) || is_stalled();
  });
  if (!running || unable) return false;
  if (known) return true;
  if (driver.captures().any_open()) return false;  // Loading a kernel could invalidate a capture.
  std::unique_ptr<Sweeper> sweeper = sweeper_of_(driver);
  return state_.run([&] {
    known = sweeper != nullptr;
    if (!known) unable_.insert(&driver);
    if (!known || state_.sweeps.knows(driver)) return;
    state_.sweeps.add_device(driver, std::move(sweeper));
    state_.rounds.add_device(driver);
  }) && known;
}

std::optional<Layout> Checker::borrow(Heap& heap, const Request& request) {
  const bool can_guard = heap.stitching();
  const GuardMode guard_mode = can_guard ? state_.options.guard_mode : GuardMode::RedZones;
  // The quarantine moves blocks about, so a loop would need new views on every turn, and each takes
  // a millisecond to map. So a stitch comes last, after some growth and after a wait.
  Request whole = request;
  whole.may_stitch = false;
  Request reusing = whole;
  reusing.effort = Effort::Reuse;
  std::optional<Layout> layout = heap.lend(reusing, guard_mode);
  if (layout || request.effort == Effort::Reuse) return layout;
  if (may_grow_freely(heap.stats(), request.nbytes)) {
    state_.run([&] { state_.quarantine.advance(Keep::WhatFits); });
    layout = heap.lend(whole, guard_mode);
  }
  if (layout) return layout;
  const bool in_time = let_streams_catch_up([&] {
    layout = heap.lend(reusing, guard_mode);
    return layout.has_value();
  });
  if (layout || !in_time) return layout;
  layout = heap.lend(request, guard_mode);
  if (layout) return layout;
  yield(heap);
  layout = heap.lend(request, guard_mode);
  if (layout || guard_mode == GuardMode::RedZones) return layout;
  return heap.lend(request, GuardMode::RedZones);
}

Address Checker::allocate(Heap& heap, const Request& request) {
  if (!is_ready_for(heap.driver(), request)) return 0;
  const StackId stack = current_stack();
  Address renewed = 0;
  state_.run([&] {
    state_.deeds.expect(stack);  // The same line launches a kernel next.
    Checked* spare = state_.spares.take(heap, request);
    if (spare == nullptr) return;
    renewed = spare->layout.span.begin;
    spare->allocated_at = stack;
    spare->library = request.library;
    hand_out(*spare, request.stream);
  });
  if (renewed != 0) return renewed;

  const std::optional<Layout> layout = borrow(heap, request);
  if (!layout) return 0;
  const auto block = std::make_shared<Checked>(
      Checked{.heap = &heap, .layout = *layout, .library = request.library, .allocated_at = stack});
  if (!layout->poisoned && !poison_new(block)) return 0;
  state_.run([&] {
    if (layout->guard_mode != state_.options.guard_mode) ++state_.coverage.unguarded_blocks;
    if (state_.kind == DriverKind::Host && layout->guard_mode != GuardMode::RedZones)
      catch_host_faults();
    state_.blocks.add(block);
    hand_out(*block, request.stream);
  });
  return layout->span.begin;
}

void Checker::hand_out(Checked& block, const StreamRef& stream) {
  if (stream.kind != StreamKind::Device) {
    Track& own = state_.order.track({&stream.driver_or(block.driver()), stream.handle});
    Order::learn_kind(own);
    block.own = own.now.track;
  }
  block.serial = ++state_.coverage.blocks;
  block.seen_throughout = state_.kind == DriverKind::Host || state_.rounds.watching();
  if (state_.kind == DriverKind::Cuda &&
      !Faults::can_trap(block.layout.span.begin, block.driver())) {
    ++state_.coverage.untrappable_blocks;
  }
  state_.quarantine.count_live(block);
  if (block.serial == 1) state_.evidence.save(state_.coverage);
}

void Checker::passed_over(Span block) noexcept {
  state_.run([&] {
    state_.blocks.displace(block);
    if (++state_.coverage.unchecked_blocks == 1) state_.evidence.save(state_.coverage);
  });
}

void Checker::used_on(Address address, Driver& device, const StreamRef& stream) noexcept {
  state_.run([&] {
    state_.rounds.add_device(device);
    const CheckedPtr block = state_.blocks.around(address);
    if (block == nullptr) return;
    if (stream.kind == StreamKind::Device) block->own = kNoTrack;
    if (block->own == kNoTrack) return;
    const TrackId track = state_.order.track({&device, stream.handle}).now.track;
    if (std::ranges::find(block->declared, track) == block->declared.end()) {
      block->declared.push_back(track);
    }
  });
}

void Checker::note_last_work(Checked& block) {
  constexpr Moment kBeforeNothing{kNoTrack, 1};
  Clock& work = block.last_work;
  if (!block.seen_throughout) return work.push_back(kBeforeNothing);
  bool has_destroyed_stream = block.own == kNoTrack;
  const auto add = [&](TrackId id) {
    const Track* track = state_.order.find(id);
    track != nullptr ? work.push_back(track->now) : void(has_destroyed_stream = true);
  };
  if (block.own == kNoTrack) {
    for (const auto& [id, track] : state_.order.tracks()) add(id);
  } else {
    add(block.own);
    std::ranges::for_each(block.declared, add);
    for (const Use& use : block.uses) work.push_back(use.moment);
  }
  if (has_destroyed_stream)
    std::ranges::copy(state_.order.of_destroyed(), std::back_inserter(work));
}

CheckedPtr Checker::take_in(const Free& free) {
  CheckedPtr block = state_.blocks.around(free.address);
  if (block == nullptr || block->stage != Stage::Live) return nullptr;
  block->freed_at = free.stack;
  if (free.captured) {
    block->stage = Stage::Captured;
    state_.quarantine.admit_none(*block);
    state_.blocks.remove(*block);
    block->heap->release_block(free.address, Release::InOrder);
    return block;
  }
  note_last_work(*block);
  // Its streams may have work that the watch does not know.
  for (const Moment moment : block->last_work) {
    if (Track* track = state_.order.find(moment.track)) track->unfenced = true;
  }
  state_.quarantine.admit(block);
  return block;
}

void Checker::freed(Heap& heap, Span span, bool captured) noexcept {
  const Free free{span.begin, current_stack(), captured};
  bool taken = false;
  // Such a function is behind its stream's work, and nothing says which stream that is. So its free
  // is never called a race.
  if (HostFunction::running()) {
    ignoring_errors([&] { taken = state_.run_later([this, free] { take_in(free); }); });
  } else {
    state_.run([&] {
      const CheckedPtr block = take_in(free);
      taken = block != nullptr;
      if (!taken || captured) return;
      if (block->seen_throughout) state_.races.judge_free(block, state_.coverage.blocks);
      if (state_.kind != DriverKind::Host) return;
      state_.quarantine.poison_at_once(*block);
      state_.sweeps.read_logs();
    });
  }
  if (!taken) heap.release_block(free.address, Release::InOrder);
}

void Checker::refused_free(Address address, const Heap* heap) noexcept {
  const StackId stack = current_stack();
  state_.run([&] {
    const CheckedPtr block = state_.blocks.around(address);
    if (heap != nullptr && (block == nullptr || block->heap != heap)) return;
    const bool again =
        block != nullptr && block->stage != Stage::Live && block->layout.span.begin == address;
    state_.evidence.add({again ? "double-free" : "invalid-free",
                         block.get(),
                         {address, address + 1},
                         state_.deeds.id_of({.stack = stack})});
  });
}

void Checker::refused_access(Span span) noexcept {
  const StackId stack = current_stack();
  state_.run([&] {
    const CheckedPtr block = state_.blocks.around(span.begin);
    if (block == nullptr) return;
    state_.evidence.add({block->stage == Stage::Live ? "refused-range" : "refused-stale",
                         block.get(), span, state_.deeds.id_of({.stack = stack})});
  });
}

bool Checker::touched_guard(Address address, std::optional<bool> wrote) {
  const StackId stack = current_stack();
  bool ours = false;
  state_.run([&] {
    const CheckedPtr block = state_.blocks.guarded_by(address);
    if (block == nullptr) return;
    const char* what = !wrote ? "guard-access" : *wrote ? "guard-write" : "guard-read";
    state_.evidence.add(
        {what, block.get(), {address, address + 1}, state_.deeds.id_of({.stack = stack})});
    block->guard_opened = ours = open_guard(address);
  });
  return ours;
}

}  // namespace gpuheap::check
