#pragma once

#include "check/host/host_faults.hpp"
#include "check/waits.hpp"
#include "driver/known_captures.hpp"

namespace gpuheap::check {

// Gives a device's sweeper, the first time that a block of it is to be checked. It runs with no
// lock held, in any number of threads. Null leaves the device unchecked, and no value only this
// block.
using SweeperSource = std::function<std::optional<std::unique_ptr<Sweeper>>(Driver& driver)>;

// Begins a checked block's life: takes it from the heap, poisons it and hands it to the program.
class Allocations {
 public:
  Allocations(State& state, Waits& waits, const SweeperSource& sweeper_of)
      : state_(state), waits_(waits), sweeper_of_(sweeper_of) {}

  // Returns zero if the block cannot be checked.
  Address allocate(Heap& heap, const Request& request) {
    Driver& driver = heap.driver();
    if (is_capturing(request.stream, driver)) return 0;
    const StackId stack = current_stack();
    Address renewed = 0;
    bool is_able = false;
    bool has_sweeper = false;
    bool routine = false;
    state_.run([&] {
      state_.call_sites.prefetch(stack);  // The same line usually launches a kernel next.
      is_able = keep_going(driver);
      has_sweeper = state_.sweeps.knows(driver);
      routine = is_routine(stack, request.nbytes);
      Checked* spare = is_able ? state_.spares.take(heap, request) : nullptr;
      if (spare == nullptr) return;
      renewed = spare->layout.span.begin;
      spare->allocated_at = stack;
      spare->library = request.library;
      hand_out(*spare, request.stream);
    });
    if (renewed != 0) return renewed;
    if (!is_able || (!has_sweeper && !load_sweeper(driver))) return 0;

    const std::optional<Layout> layout = take_from(heap, request);
    if (!layout) return 0;
    const auto block = std::make_shared<Checked>(Checked{
        .heap = &heap, .layout = *layout, .library = request.library, .allocated_at = stack});
    routine &= state_.kind == DriverKind::Cuda && layout->guard_mode == GuardMode::RedZones;
    block->is_thinly_poisoned = routine && request.nbytes >= kSmallestThin;
    if (block->is_thinly_poisoned) has_thin_blocks_ = true;
    const bool keeps_content = !layout->poisoned && routine && has_thin_blocks_;
    if (!layout->poisoned && !keeps_content && !poison_new(block)) return 0;
    state_.run([&] {
      if (keeps_content) state_.quarantine.poison_zones_aside(*block);
      if (layout->guard_mode != guard_mode_for(heap, request)) ++state_.coverage.unguarded_blocks;
      const bool has_guards = layout->guard_mode != GuardMode::RedZones;
      if (state_.kind == DriverKind::Host && has_guards) catch_host_faults();
      state_.blocks.add(block);
      hand_out(*block, request.stream);
    });
    return layout->span.begin;
  }

  // Gives the heap its freed blocks back. Those that a stalled stream holds up go untested.
  void yield(Heap& heap) noexcept {
    const auto has_none = [&] { return !state_.quarantine.has_blocks_of(heap); };
    if (!state_.ask(has_none) && !waits_.advance_until(Keep::Nothing, kPatience, has_none)) {
      const State::Lock lock(state_, State::Lock::IfJammed::DoWithout);
      if (!lock.is_held()) return;
      ignoring_errors([&] { state_.coverage.unchecked_blocks += state_.quarantine.abandon(heap); });
    }
    ignoring_errors([&] { release_guard_slots(heap); });
  }

 private:
  // Poison for this much takes a GPU as long as the launch for two red zones takes the host.
  static constexpr std::size_t kSmallestThin = 16 * MiB;

  // A fence over the device would break a capture, and the heap may not know of this one yet.
  static bool is_capturing(const StreamRef& stream, Driver& driver) {
    if (stream.handle <= kLegacyStream && kind_of(driver) == DriverKind::Cuda) return false;
    const Unwatched own_calls;
    return stream.driver_or(driver).streams().capture_id(stream.handle) != kNoCapture;
  }

  // Returns whether a block can be checked now.
  bool keep_going(const Driver& driver) {
    if (state_.kind == DriverKind::Host || state_.quarantine.due() || waits_.is_stalled()) {
      state_.quarantine.advance(Keep::WhatFits);
    }
    // During a stall no block leaves the quarantine, which would come to hold all the memory.
    return !without_sweeper_.contains(&driver) && !waits_.is_stalled();
  }

  bool load_sweeper(Driver& driver) {
    const Unwatched own_calls;
    if (driver.captures().any_open()) return false;  // Loading a kernel could break a capture.
    std::optional<std::unique_ptr<Sweeper>> sweeper = sweeper_of_(driver);
    if (!sweeper) return false;
    return state_.ask([&] {
      if (*sweeper == nullptr) {
        without_sweeper_.insert(&driver);
        return false;
      }
      if (!state_.sweeps.knows(driver)) state_.sweeps.add_device(driver, *std::move(sweeper));
      state_.rounds.add_device(driver);
      return true;
    });
  }

  // Poisoning all that a training step frees would take a fifth of the GPU's time. So once a line
  // has had many blocks, its large ones get poison only where it is tested. A routine block that is
  // cut from such memory later on gets red zones, and keeps the content that it finds.
  // A huge block counts as several, since lines that make one in each step take most of that time.
  bool is_routine(StackId stack, std::size_t nbytes) {
    constexpr std::uint8_t kCloselyChecked = 32;
    constexpr std::size_t kCountsAgain = 128 * MiB;
    constexpr std::size_t kHighestCount = 8;
    if (state_.options.precise || !state_.rounds.watching()) return false;
    if (stack >= blocks_by_stack_.size()) blocks_by_stack_.resize(stack + 1);
    if (blocks_by_stack_[stack] >= kCloselyChecked) return true;
    blocks_by_stack_[stack] += std::min(1 + (nbytes / kCountsAgain), kHighestCount);
    return false;
  }

  [[nodiscard]] GuardMode guard_mode_for(const Heap& heap, const Request& request) const {
    const GuardMode chosen = state_.options.guard_mode;
    const bool can_wrap = request.nbytes > kLargestWithoutWrap && heap.stitching();
    return chosen == GuardMode::RedZones && can_wrap ? GuardMode::Isolated : chosen;
  }

  // The quarantine moves blocks about, so a loop would need new aliases in every step, and each
  // takes a millisecond to map. So stitching comes last, after some growth and after a wait.
  std::optional<Layout> take_from(Heap& heap, const Request& request) {
    GuardMode guard_mode = heap.stitching() ? guard_mode_for(heap, request) : GuardMode::RedZones;
    std::optional<Layout> layout;
    const auto gets = [&](const Request& asked) {
      layout = take_padded(heap, asked, guard_mode);
      return layout.has_value();
    };
    Request whole = request;
    whole.may_stitch = false;
    Request reusing = whole;
    reusing.effort = Effort::Reuse;
    if (gets(reusing) || request.effort == Effort::Reuse) return layout;
    if (may_grow_freely(heap.stats(), request.nbytes)) {
      state_.run([&] { state_.quarantine.advance(Keep::WhatFits); });
      if (gets(whole)) return layout;
    }
    const bool in_time = waits_.let_streams_catch_up([&] { return gets(reusing); });
    if (layout || !in_time || gets(request)) return layout;
    yield(heap);
    if (gets(request) || guard_mode == GuardMode::RedZones) return layout;
    guard_mode = GuardMode::RedZones;
    gets(request);
    return layout;
  }

  static bool may_grow_freely(const Stats& stats, std::size_t nbytes) {
    constexpr std::size_t kPercentOfPeak = 124;
    const std::size_t peak = std::max(stats.peak_live_bytes, stats.live_bytes + nbytes);
    return stats.held_bytes + nbytes <= peak / 100 * kPercentOfPeak;
  }

  // Waits for the poison, since the program may use the block on any stream at once. If the wait
  // times out, the quarantine keeps the block from everyone until the poison has landed.
  bool poison_new(const CheckedPtr& block) {
    const bool poisoned = waits_.sweep(kPatience, [&](Batches& batches) {
      Batch& batch = batches[&block->driver()];
      batch.poison(block->zone_before());
      batch.poison(block->zone_after());
      for (const Span part : block->parts_for_poison()) batch.poison(part);
    });
    if (poisoned) return true;
    withdraw_padded(*block->heap, block->layout.span.begin);
    block->named = true;
    state_.run([&] {
      state_.blocks.add(block);
      state_.quarantine.count_live(*block);
      state_.quarantine.admit(block);
    });
    return false;
  }

  void hand_out(Checked& block, const StreamRef& stream) {
    if (stream.kind != StreamKind::Device) {
      Track& own = state_.order.track({&stream.driver_or(block.driver()), stream.handle});
      Order::learn_kind(own);
      block.own = own.now.track;
    }
    block.serial = ++state_.coverage.blocks;
    block.seen_throughout = state_.hears_of_all_work();
    if (state_.kind == DriverKind::Cuda &&
        !Faults::can_trap(block.layout.span.begin, block.driver())) {
      ++state_.coverage.untrappable_blocks;
    }
    state_.quarantine.count_live(block);
    if (block.serial == 1) state_.evidence.save(state_.coverage);
  }

  State& state_;
  Waits& waits_;
  const SweeperSource& sweeper_of_;
  std::set<const Driver*> without_sweeper_;
  std::vector<std::uint8_t> blocks_by_stack_;
  std::atomic<bool> has_thin_blocks_{false};
};

}  // namespace gpuheap::check
