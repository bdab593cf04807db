#pragma once

#include "base/error.hpp"
#include "check/evidence.hpp"
#include "check/spares.hpp"
#include "check/sweeper.hpp"

namespace gpuheap::check {

// Ranges to be swept together, in any order, except that the probes come first. A test reports
// poison that has changed, and a probe reports a range that still holds nothing but poison.
class Batch {
 public:
  void poison(Span span) { add(others_, span, sweep::Action::Poison, 0); }
  void test(Span span, CallSiteId culprit) {
    add(others_, span, sweep::Action::Test, culprit << 1);
  }
  void test_zones(const Checked& block, CallSiteId culprit = kNoCallSite) {
    test(block.zone_before(), culprit);
    test(block.zone_after(), culprit);
  }
  void test_body(const Checked& block, CallSiteId culprit = kNoCallSite) {
    for (const Span part : block.parts_for_poison()) test(part, culprit);
  }

  // A block that no work refers to may still be written: by the host, or by a pointer from memory.
  void probe_for_use(const Checked& block) {
    constexpr std::size_t kWorthAdvice = 1 * KiB;
    const bool all_poisoned = block.parts_for_poison().back().size() == 0;
    if (block.named || !all_poisoned || block.layout.span.size() < kWorthAdvice) return;
    // One block of threads reads a probe, and would take milliseconds over an unused workspace.
    const std::size_t most = kind_of(block.driver()) == DriverKind::Host ? kUnlimited : 256 * KiB;
    const Address begin = block.layout.span.begin;
    add(probes_, {begin, begin + std::min(most, block.layout.span.size())}, sweep::Action::Probe,
        0);
  }

  void probe_download(const Checked& block, const Rows& source, CallSiteId download) {
    const auto probe = [&](Span doubtful, bool is_whole_source) {
      constexpr std::size_t kBeyondChance = 4;  // Fewer bytes could be data that looks like poison.
      const Span poisoned = block.parts_for_poison().front();
      if (!block.is_thinly_poisoned && poisoned.contains(doubtful.begin)) {
        doubtful.end = std::min(doubtful.end, poisoned.end);
      }
      if (doubtful.size() < kBeyondChance) return;
      add(probes_, doubtful, sweep::Action::Probe, download << 1 | (is_whole_source ? 1 : 0));
    };
    const Span all = source.span();
    const Span written = block.written;
    const bool is_partly_written = written.overlaps(all);
    if (!is_partly_written)
      probe(source.has_gaps() ? Span{all.begin, all.begin + source.width} : all, true);
    if (source.has_gaps()) return;
    if (!block.given_to.empty()) {
      // Nothing tells where a kernel wrote, but one with too few threads leaves the end out.
      constexpr std::size_t kBeyondAnyPadding = 512;
      const Span end{all.end - kBeyondAnyPadding, all.end};
      if (all.size() > kBeyondAnyPadding && !written.overlaps(end)) probe(end, false);
    } else if (is_partly_written) {
      probe(all.end > written.end ? Span{written.end, all.end}
                                  : Span{std::min(all.begin, written.begin), written.begin},
            false);
    }
  }

  void sample(const sweep::Sample& sample, const sweep::Word* into) {
    add(others_, {address_of(sample.windows), address_of(into)}, sweep::Action::Sample, 0);
  }

  [[nodiscard]] bool empty() const { return probes_.empty() && others_.empty(); }

 private:
  friend class Sweeps;
  using Ranges = std::vector<sweep::Range>;

  static void add(Ranges& ranges, Span span, sweep::Action action, std::uint32_t tag) {
    if (span.size() > 0) ranges.push_back({span.begin, span.end, 0, tag, action});
  }

  Ranges probes_;
  Ranges others_;
};

using Batches = std::map<Driver*, Batch>;
using Fences = std::vector<std::unique_ptr<Fence>>;

// Sends batches to the devices, and turns what they log into evidence.
class Sweeps {
 public:
  Sweeps(Blocks& blocks, Spares& spares, const CallSites& call_sites, Evidence& evidence)
      : blocks_(blocks), spares_(spares), call_sites_(call_sites), evidence_(evidence) {}

  void add_device(Driver& driver, std::unique_ptr<Sweeper> sweeper) {
    static_assert(sizeof(Pinned) <= kGranule);
    const std::optional<Address> memory = driver.memory().allocate_pinned(kPinnedBytes);
    if (!memory) throw OutOfMemory("There is no pinned memory for the checker's log.");
    Device device{std::move(sweeper), new (pointer_to(*memory)) Pinned{}};
    for (std::size_t left = kSamples; left-- > 0;) {
      device.samples.push_back(static_cast<sweep::Sample*>(pointer_to(*memory + kGranule)) + left);
    }
    devices_.emplace(&driver, std::move(device));
  }

  // No sweep may still be running there.
  void remove_device(Driver& driver) {
    const auto device = devices_.extract(&driver);
    if (!device) return;
    const Address memory = address_of(device.mapped().pinned);
    driver.memory().free_pinned({memory, memory + kPinnedBytes});
  }

  [[nodiscard]] bool knows(Driver& driver) const { return devices_.contains(&driver); }

  // Returns how many launches that took.
  std::size_t send(const Batch& batch, Queue queue) {
    const Device& device = devices_.at(queue.device);
    std::size_t launches = 0;
    send(batch, device, [&](const auto& sweep) {
      device.sweeper->queue(sweep, queue.stream);
      ++launches;
    });
    return launches;
  }

  void queue_aside(const Batch& batch, Driver& driver) {
    const Device& device = devices_.at(&driver);
    send(batch, device, [&](const auto& sweep) { device.sweeper->queue_aside(sweep); });
  }

  Fences send_aside(const Batches& batches) {
    Fences fences;
    for (const auto& [driver, batch] : batches) {
      queue_aside(batch, *driver);
      if (auto fence = devices_.at(driver).sweeper->fence_aside())
        fences.push_back(std::move(fence));
    }
    return fences;
  }

  // Must run before any block goes back to the heap, since the log knows only addresses.
  // A log that has overflowed shows a later number than is due. The lost entries are skipped, since
  // that many others already report the damage.
  void read_logs() {
    for (auto& [driver, device] : devices_) {
      for (;;) {
        sweep::Entry& entry =
            device.pinned->log.entries[device.entries_read % sweep::Log::kEntries];
        const std::uint64_t number = std::atomic_ref(entry.number).load(std::memory_order_acquire);
        if (number <= device.entries_read) break;
        device.entries_read = number;
        interpret(entry);
      }
    }
  }

  // A word for each track, which its stream can store to.
  void store(const Track& track, std::uint32_t value) {
    const Address word = address_of(&word_of(*track.queue.device, track.now.track));
    devices_.at(track.queue.device).sweeper->queue_store(word, value, track.queue.stream);
  }

  [[nodiscard]] std::uint32_t stored_by(Driver& driver, TrackId track) const {
    return std::atomic_ref(word_of(driver, track)).load();
  }

  // Null if all are under way.
  sweep::Sample* take_sample(Driver& driver) {
    std::vector<sweep::Sample*>& samples = devices_.at(&driver).samples;
    if (samples.empty()) return nullptr;
    sweep::Sample* sample = samples.back();
    samples.pop_back();
    sample->clock = &devices_.at(&driver).pinned->clock;
    return sample;
  }

  void give_back_sample(Driver& driver, sweep::Sample* sample) {
    devices_.at(&driver).samples.push_back(sample);
  }

 private:
  static constexpr std::size_t kPinnedBytes = 8 * kGranule;  // A `Pinned`, and then the samples.
  static constexpr std::size_t kSamples = (kPinnedBytes - kGranule) / sizeof(sweep::Sample);

  struct Pinned {
    sweep::Log log;
    sweep::u64 clock;
    std::array<std::uint32_t, 32768> words;
  };
  struct Device {
    std::unique_ptr<Sweeper> sweeper;
    Pinned* pinned;
    std::uint64_t entries_read = 0;
    std::vector<sweep::Sample*> samples;  // Those that are free.
  };

  static void send(const Batch& batch, const Device& device, auto queue) {
    for (const Batch::Ranges* ranges : {&batch.probes_, &batch.others_}) {
      for (auto next = ranges->begin(); next != ranges->end();) {
        sweep::Sweep sweep{.log = &device.pinned->log};
        for (; next != ranges->end() && sweep.count < sweep::Sweep::kMostRanges; ++next) {
          sweep::Range& range = sweep.ranges[sweep.count++] = *next;
          range.first_tile = sweep.tiles;
          const std::size_t tiles =
              round_up(range.end - range.begin, sweep::kTileBytes) / sweep::kTileBytes;
          sweep.tiles += range.action >= sweep::Action::Probe ? 1 : tiles;
        }
        queue(sweep);
      }
    }
  }

  [[nodiscard]] std::uint32_t& word_of(Driver& driver, TrackId track) const {
    auto& words = devices_.at(&driver).pinned->words;
    return words[track % words.size()];
  }

  void interpret(const sweep::Entry& entry) {
    const CheckedPtr block = blocks_.around(entry.first);
    if (block == nullptr) return;
    Sighting seen{
        .block = block.get(), .bytes{entry.first, entry.last + 1}, .culprit = entry.tag >> 1};
    if (entry.action == sweep::Action::Probe) {
      seen.what = seen.culprit == kNoCallSite ? "unused" : "unwritten";
      if (seen.culprit == kNoCallSite) seen.bytes = block->layout.span;
      seen.sure = seen.culprit == kNoCallSite || (entry.tag & 1) != 0;
      block->named = true;  // An unused block is reported once.
      // A call that both allocates and queues work is an operator, and the block is its workspace.
      if (seen.culprit == kNoCallSite && call_sites_.has_any_at(block->allocated_at)) return;
      return evidence_.add(seen);
    }
    const bool inside = block->layout.span.contains(entry.first);
    seen.what = inside                                   ? "stale-write"
                : entry.first < block->layout.span.begin ? "underrun"
                                                         : "overrun";
    if (seen.culprit == kNoCallSite) {
      seen.suspects = inside ? block->given_to_after_free : block->given_to;
    }
    evidence_.add(seen);
    // The write may have run on into poisoned free memory, whose next block would get a false
    // alarm.
    spares_.release_all();
    forget_poison(*block->heap);
  }

  Blocks& blocks_;
  Spares& spares_;
  const CallSites& call_sites_;
  Evidence& evidence_;
  std::map<Driver*, Device> devices_;
};

}  // namespace gpuheap::check
