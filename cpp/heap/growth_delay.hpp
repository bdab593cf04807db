#pragma once

#include <chrono>

#include "pool/pool.hpp"

namespace gpuheap {

// How long a library's request may wait for freed memory before the heap grows instead.
//
// When libraries take turns on a stream, the host runs ahead, and the memory that one has freed is
// not yet safe for the next. The next one's kernels queue behind that work anyway, so a wait costs
// the device almost nothing, and it saves holding the memory twice. Nothing waits for another
// stream's memory, since that would undo the overlap that the streams were made for.
class GrowthDelay {
 public:
  using Clock = std::chrono::steady_clock;

  static bool applies(const Stats& stats, const Request& request) {
    const bool takes_turns = caches_by_stream(request.library) &&
                             stats.of(request.library).allocations < stats.allocations;
    return (takes_turns || request.library == Library::Numba) && request.nbytes > kLargestSmall;
  }

  // The delay grows with the memory at stake, up to a bound. Time that was spent in vain counts
  // against it until the device makes progress, so one long kernel is not waited for again and
  // again.
  Clock::duration for_request(const Pool& pool, const Request& request);
  void spent_in_vain(Clock::duration time) { spent_in_vain_ += time; }
  void paid_off() { spent_in_vain_ = {}; }

 private:
  Epoch device_progress_ = kClean;
  Clock::duration spent_in_vain_{};
};

}  // namespace gpuheap
