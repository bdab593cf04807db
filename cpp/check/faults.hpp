#pragma once

#include <atomic>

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

  // The checker changes a word of a kernel's arguments that equals a freed block's address. But the
  // upper half of a word may be a real integer, beside a lower half that is left over from an
  // earlier pointer. CUDA's own addresses have an upper half such as 3, and so has a matrix's
  // stride. So under the checker the heap asks for addresses whose upper half is no everyday
  // number. That is a hint, which the driver may ignore.
  static Address next_rare_address(std::size_t size) {
    constexpr Address kFirst = Address{0x6B35}
                               << 32;  // Between a Linux process's heap and mappings.
    constexpr std::size_t kWindow = 2048 * GiB;
    constexpr std::size_t kDriversUnit = 32 * MiB;
    static std::atomic<std::size_t> given{0};
    return kFirst + (given.fetch_add(round_up(size, kDriversUnit)) % kWindow);
  }

  static bool can_trap(Address pointer, const Driver& driver) {
    const bool is_rare = pointer >> 32 > 16384;
    return is_rare && driver.info().virtual_memory;
  }

  // An unmapped address to stand in for a pointer to a freed block. It faults only if it is used.
  Address trap_for(Address pointer, Driver& driver) {
    constexpr std::size_t kBeyondAnyOffset = 512 * GiB;
    constexpr std::size_t kLowerHalf = 4 * GiB;
    if (!can_trap(pointer, driver)) return pointer;
    if (unmapped_ == 0) unmapped_ = driver.memory().reserve(kBeyondAnyOffset);
    // The lower half stays, since it may be a real value beside a leftover upper half.
    return round_up(unmapped_ + kGranule, kLowerHalf) + (pointer % kLowerHalf);
  }

  void begin(const Track& track, Launch launch) {
    Stream& stream = streams_[track.now.track];
    const bool follows_a_store = stream.stored != 0 && stream.track.now.tick + 1 == track.now.tick;
    if (!follows_a_store) store(stream, track);
    const std::uint32_t reached = sweeps_.stored_by(track);
    while (!stream.launches.empty() &&
           static_cast<std::int32_t>(reached - stream.launches.front().first) > 0) {
      stream.launches.pop_front();
    }
    stream.launches.emplace_back(stream.stored, std::move(launch));
  }

  // A launch that reports the fault of an earlier one never ran.
  void end(const Track& track, bool queued) {
    Stream& stream = streams_[track.now.track];
    if (queued) return store(stream, track);
    if (!stream.launches.empty()) stream.launches.pop_back();
  }

  void forget(TrackId track) { streams_.erase(track); }

  void blame_bad_address() {
    std::vector<const Launch*> running;
    for (const auto& [id, stream] : streams_) {
      for (const auto& [word, launch] : stream.launches) {
        if (word == sweeps_.stored_by(stream.track)) running.push_back(&launch);
      }
    }
    const auto trapped =
        std::ranges::find_if(running, [](auto* one) { return !one->trapped.empty(); });
    Sighting seen{.what = trapped != running.end() ? "trap" : "fault"};
    if (trapped != running.end() || running.size() == 1) {
      const Launch& launch = trapped != running.end() ? **trapped : *running.front();
      seen.culprit = launch.site;
      seen.other_blocks = launch.trapped.empty() ? launch.live : launch.trapped;
    } else {
      for (const Launch* launch : running) seen.suspects.push_back(launch->site);
    }
    // CUDA gives no address, so the block is a guess. Red zones catch writes, so the fault was
    // likely a read, and a new block holds nothing to read. Of the rest, the smallest is the guess.
    std::ranges::stable_sort(seen.other_blocks, {}, [&](const CheckedPtr& block) {
      const bool is_new =
          block->written.size() == 0 && block->given_to == std::vector{seen.culprit};
      return std::pair(is_new, block->layout.span.size());
    });
    CheckedPtr likeliest;
    if (!seen.other_blocks.empty()) {
      likeliest = seen.other_blocks.front();
      seen.other_blocks.erase(seen.other_blocks.begin());
      seen.block = likeliest.get();
      seen.bytes = likeliest->layout.span;
    }
    evidence_.add(seen);
  }

 private:
  struct Stream {
    Track track;  // As of its latest store.
    std::uint32_t stored = 0;
    std::deque<std::pair<std::uint32_t, Launch>> launches;  // With the word during each.
  };

  void store(Stream& stream, const Track& track) {
    stream.track = {.now = track.now, .queue = track.queue};
    sweeps_.store(track, stream.stored = ++last_stored_);
  }

  Sweeps& sweeps_;
  Evidence& evidence_;
  std::map<TrackId, Stream> streams_;
  std::uint32_t last_stored_ = 0;
  Address unmapped_ = 0;
};

}  // namespace gpuheap::check
