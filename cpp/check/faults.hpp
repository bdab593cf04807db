#pragma once

#include <atomic>

#include "check/progress.hpp"

namespace gpuheap::check {

// Finds the kernel that has killed a context. CUDA tells only the next call, which may come
// hundreds of launches later. So a stream stores numbers to host memory between its launches.
class Faults {
 public:
  struct Launch {
    CallSiteId site = kNoCallSite;
    std::vector<CheckedPtr> live;
    std::vector<CheckedPtr> trapped;
  };

  Faults(Order& order, Progress& progress, Evidence& evidence)
      : order_(order), progress_(progress), evidence_(evidence) {}

  // The checker changes a word of a kernel's arguments that equals a freed block's address. But the
  // upper half of a word may be a real integer, beside a lower half that is left over from an
  // earlier pointer. CUDA's own addresses have an upper half such as 3, and so has a matrix's
  // stride. So under the checker the heap asks for addresses whose upper half is no everyday
  // number. That is a hint, which the driver may ignore.
  static Address next_rare_address(std::size_t size) {
    // This lies between a Linux process's heap and mappings. Its lower half is no everyday number.
    constexpr Address kFirst = (Address{0x6B35} << 32) + GiB;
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

  // A store costs a third of a launch. So once a program is well under way, only a `risky` launch
  // stands alone between two of them. Returns whether this one must.
  bool stands_alone(bool risky) {
    constexpr std::uint64_t kFirstLaunches = 20'000;
    return ++launches_ <= kFirstLaunches || risky;
  }

  // False if the stream cannot be marked, as after a fault. `end` must not be called then.
  bool begin(Track& track, Launch launch, bool alone) {
    constexpr int kMostBetweenStores = 32;
    if (!progress_.can_mark(track)) return false;
    Stream& stream = streams_[track.now.track];
    const bool is_due = alone || track.last_mark == 0 || ++stream.since_store >= kMostBetweenStores;
    if (is_due && has_room(track, launch)) {
      stream.since_store = 0;
      const Ticket ticket = progress_.mark(track);
      if (!progress_.is_valid(ticket)) return false;
      const std::uint32_t reached = progress_.last_stored(ticket);
      while (!stream.launches.empty() &&
             static_cast<std::int32_t>(reached - stream.launches.front().during.number) > 0) {
        stream.launches.pop_front();
      }
    }
    stream.launches.push_back({Progress::latest(track), track.now, std::move(launch)});
    return true;
  }

  // A launch that reports the fault of an earlier one never ran.
  void end(Track& track, bool alone, bool queued) {
    std::deque<Queued>& launches = streams_[track.now.track].launches;
    if (launches.empty()) return;
    if (!queued) return launches.pop_back();
    if (alone && has_room(track, launches.back().launch)) progress_.mark(track);
  }

  void forget(TrackId track) { streams_.erase(track); }
  void forget_all() { streams_.clear(); }

  // For a fault of another kind than a bad address, such as a failed assertion.
  void blame_halt() { evidence_.add(blame_among(running(), "halt")); }

  void blame_bad_address() {
    std::vector<const Launch*> launches = running();
    const auto is_isolated = [](const CheckedPtr& block) {
      return block->layout.span.size() > kLargestWithoutWrap;
    };
    const auto trapped =
        std::ranges::find_if(launches, [](auto* one) { return !one->trapped.empty(); });
    const bool is_trap = trapped != launches.end();
    if (is_trap) launches = {*trapped};
    Sighting seen = blame_among(launches, is_trap ? "trap" : "fault");
    if (seen.culprit != kNoCallSite) {
      seen.other_blocks = is_trap ? launches.front()->trapped : launches.front()->live;
    }
    // CUDA gives no address, so the block is a guess. An index wraps only in a huge one. Else red
    // zones catch writes, so the fault was likely a read, and a new block holds nothing to read. Of
    // the rest, the smallest is the guess.
    std::ranges::stable_sort(seen.other_blocks, {}, [&](const CheckedPtr& block) {
      const bool is_new =
          block->written.size() == 0 && block->given_to == std::vector{seen.culprit};
      return std::tuple(!is_isolated(block), is_new, block->layout.span.size());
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
  struct Queued {
    Ticket during;  // The latest that the stream has reached while the launch runs.
    Moment moment;
    Launch launch;
  };

  struct Stream {
    int since_store = 0;
    std::deque<Queued> launches;
  };

  // A trap is a test, which needs marks: the launch that has one is blamed before its neighbours.
  bool has_room(Track& track, const Launch& launch) {
    return launch.trapped.empty() ? progress_.has_room_for_names(track) : progress_.has_room(track);
  }

  [[nodiscard]] std::vector<const Launch*> running() const {
    std::vector<const Launch*> found;
    for (const auto& [id, stream] : streams_) {
      for (const auto& [during, moment, launch] : stream.launches) {
        if (!progress_.is_valid(during) || order_.known_done(moment)) continue;
        if (progress_.last_stored(during) == during.number) found.push_back(&launch);
      }
    }
    return found;
  }

  static Sighting blame_among(const std::vector<const Launch*>& launches, const char* what) {
    Sighting seen{.what = what};
    for (const Launch* launch : launches) add_once(seen.suspects, launch->site);
    if (seen.suspects.size() == 1) seen.culprit = std::exchange(seen.suspects, {}).front();
    return seen;
  }

  Order& order_;
  Progress& progress_;
  Evidence& evidence_;
  std::map<TrackId, Stream> streams_;
  std::uint64_t launches_ = 0;
  Address unmapped_ = 0;
};

}  // namespace gpuheap::check
