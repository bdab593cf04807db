#pragma once

#include "check/waits.hpp"

namespace gpuheap::check {

// Waits for the program's work and then tests every block: on request, or before a heap closes.
class Verifier {
 public:
  Verifier(State& state, Waits& waits) : state_(state), waits_(waits) {}

  void verify(bool last) {
    constexpr Seconds kLongPatience{10};
    HostFunction::forbid("verify memory");
    Round all_work = 0;
    bool in_use = false;
    state_.run([&] {
      in_use = state_.coverage.blocks > 0;
      all_work = in_use ? state_.rounds.request() : 0;
    });
    if (in_use) {
      const auto is_done = [&] { return state_.rounds.passed(all_work); };
      const bool settled = waits_.advance_until(Keep::WhatFits, kLongPatience, is_done);
      const bool tested = test_every_block(nullptr, /*for_use=*/last && settled, kLongPatience);
      state_.run([&] { state_.coverage.left_work_behind = !settled || !tested; });
    }
    state_.run([&] {
      state_.races.drop_cases();
      if (last) state_.finish();
      if (in_use || state_.coverage.unchecked_blocks > 0) state_.evidence.save(state_.coverage);
    });
  }

  // Tests the heap's blocks and forgets them. False if that needs a wait which is not allowed.
  bool verify_and_forget(Heap& heap, bool may_wait) noexcept {
    if (HostFunction::running()) return false;
    state_.run([] {});  // Carries out the frees that host functions have put off.
    bool has_any = false;
    bool has_live = false;
    const Round all_work = [&] {
      const State::Lock lock(state_);
      state_.blocks.for_each([&](const Checked& block) {
        has_any |= block.heap == &heap;
        has_live |= block.heap == &heap && block.stage == Stage::Live;
      });
      return has_live ? state_.rounds.request() : 0;
    }();
    const auto settled = [&] {
      return state_.rounds.passed(all_work) && !state_.quarantine.has_blocks_of(heap);
    };
    const Seconds patience = may_wait ? kPatience : Seconds{};
    if (has_any && !waits_.advance_until(Keep::Nothing, patience, settled)) {
      if (!may_wait && state_.run([] {})) return false;  // A stopped checker holds up nothing.
      state_.run([&] { state_.coverage.left_work_behind = true; });
    }
    // The heap unmaps its memory next, so no sweep may still be running.
    constexpr Seconds kForever{std::numeric_limits<double>::infinity()};
    if (has_any) test_every_block(&heap, /*for_use=*/false, kForever);
    const State::Lock lock(state_);
    state_.quarantine.forget(heap);
    state_.blocks.for_each([&](const Checked& block) {
      if (block.heap == &heap && block.stage == Stage::Live) state_.quarantine.count_freed(block);
    });
    state_.blocks.forget(heap);
    return true;
  }

 private:
  bool test_every_block(const Heap* only, bool for_use, Seconds patience) {
    return waits_.sweep(patience, [&](Batches& batches) {
      state_.quarantine.test_kept(batches, only);
      state_.blocks.for_each([&](const Checked& block) {
        if (block.stage > Stage::Freed || (only != nullptr && block.heap != only)) return;
        batches[&block.driver()].test_zones(block);
        if (for_use) batches[&block.driver()].probe_for_use(block);
      });
    });
  }

  State& state_;
  Waits& waits_;
};

}  // namespace gpuheap::check
