#pragma once

#include "check/state.hpp"

namespace gpuheap::check {

// Takes a freed block into the quarantine, and notes which work may still use it.
class Frees {
 public:
  explicit Frees(State& state) : state_(state) {}

  // Returns false if the block is not the checker's, or the checker has stopped.
  bool take(Address address, bool captured) noexcept {
    const StackId stack = current_stack();
    bool taken = false;
    // A host function runs after its stream's work, but nothing says which stream that is. So a
    // free inside one is never judged a race.
    if (HostFunction::running()) {
      const auto later = [=, this] { admit(address, stack, captured); };
      ignoring_errors([&] { taken = state_.run_later(later); });
      return taken;
    }
    state_.run([&] {
      const CheckedPtr block = admit(address, stack, captured);
      taken = block != nullptr;
      if (!taken || captured) return;
      if (block->seen_throughout) state_.races.judge_free(block, state_.coverage.blocks);
      if (state_.kind != DriverKind::Host) return;
      state_.quarantine.poison_at_once(*block);
      state_.sweeps.read_logs();
    });
    return taken;
  }

 private:
  CheckedPtr admit(Address address, StackId stack, bool captured) {
    CheckedPtr block = state_.blocks.around(address);
    if (block == nullptr || block->stage != Stage::Live) return nullptr;
    block->freed_at = stack;
    if (captured) {
      block->stage = Stage::Captured;
      state_.quarantine.count_freed(*block);
      state_.blocks.remove(*block);
      release_padded(*block->heap, address, Release::InOrder);
      return block;
    }
    note_last_work(*block);
    // The block's streams may have work that was never reported, so the next round fences them.
    for (const Moment moment : block->last_work) {
      if (Track* track = state_.order.find(moment.track)) track->unfenced = true;
    }
    state_.quarantine.admit(block);
    return block;
  }

  void note_last_work(Checked& block) {
    constexpr Moment kPrecedesNothing{kNoTrack, 1};
    Clock& work = block.last_work;
    if (!block.seen_throughout) return work.push_back(kPrecedesNothing);
    bool has_destroyed = block.own == kNoTrack;
    const auto add = [&](TrackId id) {
      const Track* track = state_.order.find(id);
      track != nullptr ? work.push_back(track->now) : void(has_destroyed = true);
    };
    if (block.own == kNoTrack) {
      for (const auto& [id, track] : state_.order.tracks()) add(id);
    } else {
      add(block.own);
      std::ranges::for_each(block.declared, add);
      for (const Use& use : block.uses) work.push_back(use.moment);
    }
    if (has_destroyed) std::ranges::copy(state_.order.of_destroyed(), std::back_inserter(work));
  }

  State& state_;
};

}  // namespace gpuheap::check
