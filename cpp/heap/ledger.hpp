#pragma once

#include <algorithm>
#include <functional>

#include "heap/records.hpp"

namespace gpuheap {

struct Stats {
  std::uint64_t live_bytes = 0;
  std::uint64_t peak_live_bytes = 0;
  std::uint64_t held_bytes = 0;
  std::uint64_t peak_held_bytes = 0;
  std::uint64_t live_blocks = 0;
  std::uint64_t allocations = 0;
  std::uint64_t stitched_allocations = 0;
  std::uint64_t mapping_calls = 0;  // Pages or segments mapped or unmapped, views included.
};

// Memory that a library took from the driver itself, but that counts as this heap's.
struct OutsideUse {
  std::uint64_t live_bytes = 0;
  std::uint64_t live_blocks = 0;
  std::uint64_t held_bytes = 0;
  std::uint64_t allocations = 0;
};

// Hears of memory taken from the driver or given back. It runs under the heap's lock.
using HeldObserver = std::function<void(Span memory, Arena arena, bool taken)>;

// The statistics and the limit.
class Ledger {
 public:
  Ledger(Driver& driver, std::size_t limit, bool shared);
  Ledger(const Ledger&) = delete;
  Ledger& operator=(const Ledger&) = delete;
  ~Ledger();

  void allocated(std::size_t nbytes, bool stitched) {
    Stats& stats = record_->stats;
    stats.live_bytes += nbytes;
    stats.peak_live_bytes = std::max(stats.peak_live_bytes, stats.live_bytes);
    ++stats.live_blocks;
    ++stats.allocations;
    stats.stitched_allocations += stitched ? 1 : 0;
  }

  void freed(std::size_t nbytes) {
    record_->stats.live_bytes -= nbytes;
    --record_->stats.live_blocks;
  }

  void took(Span memory, Arena arena);
  void gave_back(Span memory, Arena arena);
  void mapped(std::size_t pages) { record_->stats.mapping_calls += pages; }
  void set_outside_use(const OutsideUse& now);
  void reset_peaks();
  void observe(HeldObserver observer) { observer_ = std::move(observer); }

  [[nodiscard]] const Stats& stats() const { return record_->stats; }
  [[nodiscard]] const OutsideUse& outside_use() const { return outside_; }

  void set_limit(std::size_t limit) { limit_ = limit; }
  [[nodiscard]] std::size_t limit() const { return limit_; }
  // The most that may be held, and how much more that is than now.
  [[nodiscard]] std::size_t budget(std::size_t ceiling) const {
    return std::min({limit_, capacity_, ceiling});
  }
  [[nodiscard]] std::size_t room(std::size_t ceiling) const {
    return budget(ceiling) - std::min(budget(ceiling), stats().held_bytes);
  }

 private:
  // gpuheap/runlog.py reads this layout.
  struct Record {
    std::uint64_t pid = 0;
    std::uint64_t on_cuda = 0;
    std::uint64_t device = 0;
    std::uint64_t shared = 0;
    Stats stats;
  };

  void hold(std::uint64_t bytes);
  void publish();

  Record unpublished_;
  Record* record_ = &unpublished_;
  bool ever_held_ = false;
  std::size_t limit_;
  std::size_t capacity_;
  OutsideUse outside_;
  HeldObserver observer_;
};

}  // namespace gpuheap
