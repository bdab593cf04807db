// What the checker does that waits: making room, and testing blocks on demand.

#include "base/error.hpp"
#include "check/checker.hpp"

namespace gpuheap::check {
namespace {

using Keep = Quarantine::Keep;
using Stage = Checked::Stage;

// A stream may be waiting for this very thread, so no wait is without a bound.
constexpr std::chrono::seconds kPatience{2};
constexpr std::chrono::seconds kPatienceOfVerify{10};

}  // namespace

bool Checker::await(Keep keep, Seconds patience, const std::function<bool()>& done) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  for (Backoff backoff;;) {
    bool is_done = false;
    bool capturing = false;
    const bool running = state_.run([&] {
      state_.quarantine.advance(keep);
      is_done = done();
      capturing = !is_done && state_.rounds.capturing();  // No round can begin then.
    });
    if (is_done) return true;
    if (!running || capturing || std::chrono::steady_clock::now() >= deadline) return false;
    const Waiting waiting;
    backoff.pause();
  }
}

// The checker's own stream can be held up too: streams share the hardware's queues.
bool Checker::sweep_and_wait(Seconds patience, const std::function<void(Batches&)>& gather) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  Round round = 0;
  state_.run([&] {
    Batches batches;
    gather(batches);
    round = state_.quarantine.sweep_aside(batches);
  });
  for (Backoff backoff;;) {
    bool done = false;
    const bool too_late = std::chrono::steady_clock::now() >= deadline;
    const bool running = state_.run([&] {
      done = state_.quarantine.has_swept(round);
      if (!done && too_late) stalled_sweep_ = std::max(stalled_sweep_, round);
    });
    if (done || !running) return true;
    if (too_late) return false;
    const Waiting waiting;
    backoff.pause();
  }
}

// Waited for, since the program may use the block on any stream at once. Failing that, the
// quarantine keeps the block from everyone until the poison has landed.
bool Checker::poison_new(const CheckedPtr& block) {
  const bool poisoned = sweep_and_wait(kPatience, [&](Batches& batches) {
    Batch& batch = batches[&block->driver()];
    batch.poison(block->zone_before());
    batch.poison(block->zone_after());
    for (const Span part : block->parts_for_poison()) batch.poison(part);
  });
  if (poisoned) return true;
  block->heap->withdraw_block(block->layout.span.begin);
  block->named = true;
  state_.run([&] {
    state_.blocks.add(block);
    state_.quarantine.count_live(*block);
    state_.quarantine.admit(block);
  });
  return false;
}

// A program runs far ahead of its GPU, and a block leaves the quarantine only when that has caught
// up.
bool Checker::let_streams_catch_up(const std::function<bool()>& has_room) {
  const auto is_enough = [&] { return !state_.quarantine.overfull() || has_room(); };
  if (await(Keep::WhatFits, kPatience, is_enough)) return true;
  state_.run([&] { stalled_round_ = state_.rounds.next() - 1; });
  return false;
}

// New blocks go unchecked meanwhile, or the quarantine would come to hold all the memory there is.
bool Checker::is_stalled() {
  if (stalled_sweep_ != 0 && state_.quarantine.has_swept(stalled_sweep_)) stalled_sweep_ = 0;
  return stalled_sweep_ != 0 ||
         (!state_.rounds.passed(stalled_round_) && state_.quarantine.overfull());
}

void Checker::yield(Heap& heap) noexcept {
  const auto is_rid_of_them = [&] { return !state_.quarantine.has_blocks_of(heap); };
  bool had_none = false;
  state_.run([&] { had_none = is_rid_of_them(); });
  if (!had_none && !await(Keep::Nothing, kPatience, is_rid_of_them)) {
    const State::Turn turn(state_);
    ignoring_errors([&] { state_.coverage.unchecked_blocks += state_.quarantine.abandon(heap); });
  }
  ignoring_errors([&] { heap.release_guard_slots(); });
}

bool Checker::let_go(Heap& heap, bool may_wait) noexcept {
  if (HostFunction::running()) return false;
  state_.run([] {});  // For the frees that were put off.
  bool has_freed = false;
  bool has_live = false;
  const Round all_work = [&] {
    const State::Turn turn(state_);
    state_.blocks.for_each([&](const Checked& block) {
      if (block.heap == &heap) (block.stage == Stage::Live ? has_live : has_freed) = true;
    });
    return has_live ? state_.rounds.request() : 0;
  }();
  const auto is_settled = [&] {
    return state_.rounds.passed(all_work) && !state_.quarantine.has_blocks_of(heap);
  };
  if ((has_live || has_freed) &&
      !await(Keep::Nothing, may_wait ? kPatience : Seconds{}, is_settled)) {
    if (!may_wait && state_.run([] {})) return false;
    state_.run([&] { state_.coverage.left_work_behind = true; });
  }
  // The memory goes next, so no sweep may be left behind.
  constexpr Seconds kForever{std::numeric_limits<double>::infinity()};
  if (has_live || has_freed) test_every_block(&heap, /*for_use=*/false, kForever);
  const State::Turn turn(state_);
  state_.quarantine.forget(heap);
  state_.blocks.for_each([&](const Checked& block) {
    if (block.heap == &heap && block.stage == Stage::Live) state_.quarantine.admit_none(block);
  });
  state_.blocks.forget(heap);
  return true;
}

bool Checker::test_every_block(const Heap* only, bool for_use, Seconds patience) {
  return sweep_and_wait(patience, [&](Batches& batches) {
    state_.quarantine.test_kept(batches, only);
    state_.blocks.for_each([&](const Checked& block) {
      if (block.stage > Stage::Freed || (only != nullptr && block.heap != only)) return;
      batches[&block.driver()].test_zones(block);
      if (for_use) batches[&block.driver()].probe_for_use(block);
    });
  });
}

void Checker::verify(bool last) {
  HostFunction::forbid("verify memory");
  Round all_work = 0;
  bool in_use = false;
  state_.run([&] {
    in_use = state_.coverage.blocks > 0;
    all_work = in_use ? state_.rounds.request() : 0;
  });
  if (in_use) {
    const bool settled =
        await(Keep::WhatFits, kPatienceOfVerify, [&] { return state_.rounds.passed(all_work); });
    const bool tested = test_every_block(nullptr, /*for_use=*/last && settled, kPatienceOfVerify);
    state_.run([&] { state_.coverage.left_work_behind = !settled || !tested; });
  }
  state_.run([&] {
    state_.races.drop_cases();
    if (last) state_.finish();
    if (in_use || state_.coverage.unchecked_blocks > 0) state_.evidence.save(state_.coverage);
  });
}

std::string Checker::evidence() {
  const State::Turn turn(state_);
  return state_.evidence.lines(state_.coverage);
}

}  // namespace gpuheap::check
