#pragma once

#include "check/sweeps.hpp"

namespace gpuheap::check {

// Finds the kernel that has killed a context. CUDA tells only the next call, which may come
// hundreds of launches later. So a stream stores a number to pinned memory around each launch that
// may fault.
class Faults {
 public:
  struct Launch {
    DeedId deed = kNoDeed;
    std::vector<CheckedPtr> live;
    std::vector<CheckedPtr> trapped;
  };

  Faults(Sweeps& sweeps, Evidence& evidence) : sweeps_(sweeps), evidence_(evidence) {}

  static bool can_trap(Address pointer, const Driver& driver);
  // Where no memory is, for a pointer to a freed block. If the kernel ignores it, nothing happens.
  Address trap_for(Address pointer, Driver& driver);

  void begin(const Track& track, Launch launch);
  void end(const Track& track, bool queued);
  void forget(TrackId track) { streams_.erase(track); }

  void blame_bad_address();

 private:
  struct Stream {
    Track track;  // As of its latest store.
    std::uint32_t stored = 0;
    std::deque<std::pair<std::uint32_t, Launch>> launches;  // Each runs while the word is that.
  };

  void store(Stream& stream, const Track& track);

  Sweeps& sweeps_;
  Evidence& evidence_;
  std::map<TrackId, Stream> streams_;
  std::uint32_t last_stored_ = 0;
  Address unmapped_ = 0;
};

}  // namespace gpuheap::check
