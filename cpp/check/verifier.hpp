#pragma once

// Waits for the program's work and then tests every block: on request, or before a heap closes.

#include "check/waits.hpp"

namespace gpuheap::check {

inline bool test_every_block(State& state, Waits& waits, const Heap* only, bool for_use,
                             Seconds patience) {
  return waits.sweep(patience, [&](Batches& batches) {
    state.quarantine.test_kept(batches, only);
    state.blocks.for_each([&](const Checked& block) {
      if (block.stage > Stage::Freed || (only != nullptr && block.heap != only)) return;
      batches[&block.driver()].test_zones(block);
      if (for_use) batches[&block.driver()].probe_for_use(block);
    });
  });
}

inline void verify(State& state, Waits& waits, bool last) {
  constexpr Seconds kLongPatience{10};
  HostFunction::forbid("verify memory");
  const bool in_use = state.ask([&] { return state.coverage.blocks > 0; });
  if (in_use) {
    state.run([&] { state.host_races.compare_all(); });
    const Round all_work = state.ask([&] { return state.rounds.request(); });
    const auto is_done = [&] { return state.rounds.passed(all_work); };
    const bool settled = waits.advance_until(Keep::WhatFits, kLongPatience, is_done);
    const bool tested =
        test_every_block(state, waits, nullptr, /*for_use=*/last && settled, kLongPatience);
    state.run([&] {
      state.coverage.left_work_behind = !settled || !tested;
      state.conclude_races();
      if (!settled) return;
      // The program has waited for all of its work by this call.
      state.host_races.forget_all();
      state.blocks.for_each([](Checked& block) { block.put_uses_in_the_past(); });
    });
  }
  state.run([&] {
    state.races.drop_cases();
    if (last) state.finish();
    if (in_use || state.coverage.unchecked_blocks > 0) state.evidence.save(state.coverage);
  });
}

// Closing a heap waits for the streams of its blocks, and the program may count on that.
inline void excuse_streams_of(const Heap& heap, State& state) {
  state.host_races.compare_all();
  std::set<TrackId> awaited;
  state.blocks.for_each([&](const Checked& block) {
    if (block.heap != &heap) return;
    awaited.insert(block.own);
    awaited.insert(block.declared.begin(), block.declared.end());
  });
  if (awaited.contains(kNoTrack)) return state.signals.all_may_be_known();
  for (const TrackId id : awaited) {
    const Track* track = state.order.find(id);
    track != nullptr ? state.signals.may_be_known(*track) : state.signals.destroyed_may_be_known();
  }
}

// Tests the heap's blocks and forgets them. False if that needs a wait which is not allowed.
inline bool verify_and_forget(State& state, Waits& waits, Heap& heap, bool may_wait) noexcept {
  if (HostFunction::running()) return false;
  state.run([] {});  // Carries out the frees that host functions have put off.
  if (may_wait) state.run([&] { excuse_streams_of(heap, state); });
  bool has_any = false;
  bool has_live = false;
  const Round all_work = [&] {
    const State::Lock lock(state);
    state.blocks.for_each([&](const Checked& block) {
      has_any |= block.heap == &heap;
      has_live |= block.heap == &heap && block.stage == Stage::Live;
    });
    return has_live ? state.rounds.request() : 0;
  }();
  const auto settled = [&] {
    return state.rounds.passed(all_work) && !state.quarantine.has_blocks_of(heap);
  };
  const Seconds patience = may_wait ? kPatience : Seconds{};
  if (has_any && !waits.advance_until(Keep::Nothing, patience, settled)) {
    if (!may_wait && state.run([] {})) return false;  // A stopped checker holds up nothing.
    state.run([&] { state.coverage.left_work_behind = true; });
  }
  // The heap unmaps its memory next, so no sweep may still be running.
  constexpr Seconds kForever{std::numeric_limits<double>::infinity()};
  if (has_any) test_every_block(state, waits, &heap, /*for_use=*/false, kForever);
  const State::Lock lock(state);
  state.quarantine.forget(heap);
  state.blocks.for_each([&](const Checked& block) {
    if (block.heap == &heap && block.stage == Stage::Live) state.quarantine.count_freed(block);
  });
  state.blocks.forget(heap);
  return true;
}

}  // namespace gpuheap::check
