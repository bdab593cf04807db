#pragma once

// Takes a freed block into the quarantine, and notes which work may still use it.

#include "check/state.hpp"

namespace gpuheap::check {

inline void note_last_work(State& state, Checked& block) {
  constexpr Moment kPrecedesNothing{kNoTrack, 1};
  Clock& work = block.last_work;
  if (!block.seen_throughout) return work.push_back(kPrecedesNothing);
  bool has_destroyed = block.own == kNoTrack;
  const auto add = [&](TrackId id) {
    const Track* track = state.order.find(id);
    track != nullptr ? work.push_back(track->now) : void(has_destroyed = true);
  };
  if (block.own == kNoTrack) {
    for (const auto& [id, track] : state.order.tracks()) add(id);
  } else {
    add(block.own);
    std::ranges::for_each(block.declared, add);
    for (const Use& use : block.uses) work.push_back(use.moment);
  }
  if (has_destroyed) std::ranges::copy(state.order.of_destroyed(), std::back_inserter(work));
}

inline CheckedPtr admit_freed(State& state, Address address, StackId stack, bool captured) {
  CheckedPtr block = state.blocks.around(address);
  if (block == nullptr || block->stage != Stage::Live) return nullptr;
  block->freed_at = stack;
  if (captured) {
    block->stage = Stage::Captured;
    state.quarantine.count_freed(*block);
    state.blocks.remove(*block);
    release_padded(*block->heap, address, Release::InOrder);
    return block;
  }
  note_last_work(state, *block);
  // The block's streams may have work that was never reported, so the next round fences them.
  for (const Moment moment : block->last_work) {
    if (Track* track = state.order.find(moment.track)) track->unfenced = true;
  }
  state.quarantine.admit(block);
  return block;
}

// Returns false if the block is not the checker's, or the checker has stopped.
inline bool take_freed(State& state, Address address, bool captured) noexcept {
  const StackId stack = current_stack();
  bool taken = false;
  // A host function runs after its stream's work, but nothing says which stream that is. So a
  // free inside one is never judged a race.
  if (HostFunction::running()) {
    const auto later = [=, &state] { admit_freed(state, address, stack, captured); };
    ignoring_errors([&] { taken = state.run_later(later); });
    return taken;
  }
  state.run([&] {
    const CheckedPtr block = admit_freed(state, address, stack, captured);
    taken = block != nullptr;
    if (!taken || captured) return;
    if (block->seen_throughout) state.races.judge_free(block, state.coverage.blocks);
    if (state.kind != DriverKind::Host) return;
    state.quarantine.poison_at_once(*block);
    state.sweeps.read_logs();
  });
  return taken;
}

}  // namespace gpuheap::check
