#pragma once

#include "check/sweeps.hpp"

namespace gpuheap::check {

// Finds the kernel that has killed a context. CUDA tells only the next call, which may come
// hundreds of launches later. So around each risky launch a stream stores a number to host memory.
class Faults {
 public:
  struct Launch {
    CallSiteId site = kNoCallSite;
    std::vector<CheckedPtr> live;
    std::vector<CheckedPtr> trapped;
  };

  Faults(Sweeps& sweeps, Evidence& evidence) : sweeps_(sweeps), evidence_(evidence) {}

  static Address next_rare_address(std::size_t size);  // A hint, which the driver may ignore.
  static bool can_trap(Address pointer, const Driver& driver);
  // An unmapped address to stand in for a pointer to a freed block. It faults only if it is used.
  Address trap_for(Address pointer, Driver& driver);

  void begin(const Track& track, Launch launch);
  void end(const Track& track, bool queued);
  void forget(TrackId track) { streams_.erase(track); }

  void blame_bad_address();

 private:
  struct Stream {
    Track track;  // As of its latest store.
    std::uint32_t stored = 0;
    std::deque<std::pair<std::uint32_t, Launch>> launches;  // With the word during each.
  };

  void store(Stream& stream, const Track& track);

  Sweeps& sweeps_;
  Evidence& evidence_;
  std::map<TrackId, Stream> streams_;
  std::uint32_t last_stored_ = 0;
  Address unmapped_ = 0;
};

}  // namespace gpuheap::check
