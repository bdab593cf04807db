#pragma once

#include "check/rounds.hpp"

namespace gpuheap::check {

enum class Keep : std::uint8_t { WhatFits, Nothing };

// Freed blocks, first in and first out. A block waits until the program's streams are done with it;
// its red zones are tested and it is poisoned; it is kept while there is room; its poison is
// tested; and it goes to the spares or the heap, poisoned for its next life. Nothing here waits.
class Quarantine {
 public:
  Quarantine(DriverKind kind, Blocks& blocks, Spares& spares, Order& order, StreamRounds& rounds,
             Sweeps& sweeps)
      : kind_(kind),
        blocks_(blocks),
        spares_(spares),
        order_(order),
        rounds_(rounds),
        sweeps_(sweeps) {}

  void count_live(const Checked& block);
  void admit(const CheckedPtr& block);
  void count_freed(const Checked& block) { live_bytes_ -= block.layout.footprint; }

  // On the host driver the program's next line may write to the block, so the poison cannot wait.
  void poison_at_once(Checked& block);
  // Poisons a freed block ahead of work that refers to it, since later poison would cover what the
  // work writes. False if the block's earlier users may not be done by then.
  bool poison_before(Checked& block, const Track& track, Batch& batch);
  // Does that for the latest freed blocks, since a kernel can read a stale pointer from memory.
  void poison_latest_before(Track& track, Batch& batch);
  void was_swept_on(Checked& block, Track& track);

  void advance(Keep keep);
  [[nodiscard]] bool due() const;
  [[nodiscard]] bool overfull() const { return bytes_ > budget(); }
  [[nodiscard]] bool has_blocks_of(const Heap& heap) const;
  // No block leaves the quarantine before these sweeps are done. `has_swept` also reads their logs.
  Round sweep_aside(const Batches& batches);
  bool has_swept(Round round);
  void test_kept(Batches& batches, const Heap* only) const;

  // Gives the heap its blocks as they are, where no sweep is in the way. Counts the untested ones.
  std::size_t abandon(const Heap& heap);
  void forget(const Heap& heap);

 private:
  using Fifo = std::deque<CheckedPtr>;

  [[nodiscard]] std::size_t budget() const;
  [[nodiscard]] bool is_idle(const Checked& block) const;
  static void poison(Checked& block, Batch& batch);
  void test_poison(const Checked& block, Batch& batch) const;
  void release(const CheckedPtr& block, Release how);

  DriverKind kind_;
  Blocks& blocks_;
  Spares& spares_;
  Order& order_;
  StreamRounds& rounds_;
  Sweeps& sweeps_;
  Rounds aside_;            // Of the sweeps on the checker's own stream.
  Round others_round_ = 0;  // Of the latest `sweep_aside`.

  Fifo waiting_;
  Fifo kept_;
  Fifo leaving_;
  std::size_t bytes_ = 0;  // Of all three lists.
  std::size_t live_bytes_ = 0;
  std::size_t peak_live_bytes_ = 0;
  std::size_t new_blocks_ = 0;  // Admitted since the last `advance`.
  std::size_t new_bytes_ = 0;
};

}  // namespace gpuheap::check
