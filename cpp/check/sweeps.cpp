#include "check/sweeps.hpp"

#include "base/error.hpp"

namespace gpuheap::check {

// A block that no work refers to may still be written: by the host, or by a pointer from memory.
void Batch::probe_for_use(const Checked& block) {
  constexpr std::size_t kWorthAdvice = 1 * KiB;
  const bool all_poisoned = block.parts_for_poison().back().size() == 0;
  if (block.named || !all_poisoned || block.layout.span.size() < kWorthAdvice) return;
  // One block of threads reads a probe, and would take milliseconds over an unused workspace.
  const std::size_t most = kind_of(block.driver()) == DriverKind::Host ? kUnlimited : 256 * KiB;
  const Address begin = block.layout.span.begin;
  add(probes_, {begin, begin + std::min(most, block.layout.span.size())}, sweep::Action::Probe, 0);
}

void Batch::probe_download(const Checked& block, const Rows& source, CallSiteId download) {
  const auto probe = [&](Span doubtful, bool is_whole_source) {
    constexpr std::size_t kBeyondChance = 4;  // Fewer bytes could be data that looks like poison.
    const Span poisoned = block.parts_for_poison().front();
    if (poisoned.contains(doubtful.begin)) doubtful.end = std::min(doubtful.end, poisoned.end);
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

void Sweeps::add_device(Driver& driver, std::unique_ptr<Sweeper> sweeper) {
  static_assert(sizeof(Pinned) <= kGranule);
  const std::optional<Address> memory = driver.memory().allocate_pinned(kGranule);
  if (!memory) throw OutOfMemory("There is no pinned memory for the checker's log.");
  devices_.emplace(&driver, Device{std::move(sweeper), new (pointer_to(*memory)) Pinned{}});
}

template <class Queuing>
void Sweeps::send(const Batch& batch, const Device& device, Queuing queue) {
  for (const Batch::Ranges* ranges : {&batch.probes_, &batch.others_}) {
    for (auto next = ranges->begin(); next != ranges->end();) {
      sweep::Sweep sweep{.log = &device.pinned->log};
      for (; next != ranges->end() && sweep.count < sweep::Sweep::kMostRanges; ++next) {
        sweep::Range& range = sweep.ranges[sweep.count++] = *next;
        range.first_tile = sweep.tiles;
        const std::size_t tiles =
            round_up(range.end - range.begin, sweep::kTileBytes) / sweep::kTileBytes;
        sweep.tiles += range.action == sweep::Action::Probe ? 1 : tiles;
      }
      queue(sweep);
    }
  }
}

void Sweeps::send(const Batch& batch, Queue queue) {
  if (batch.empty()) return;
  const Device& device = devices_.at(queue.device);
  send(batch, device, [&](const auto& sweep) { device.sweeper->queue(sweep, queue.stream); });
}

Fences Sweeps::send_aside(const Batches& batches) {
  Fences fences;
  for (const auto& [driver, batch] : batches) {
    const Device& device = devices_.at(driver);
    send(batch, device, [&](const auto& sweep) { device.sweeper->queue_aside(sweep); });
    if (auto fence = device.sweeper->fence_aside()) fences.push_back(std::move(fence));
  }
  return fences;
}

// A log that has overflowed shows a later number than is due. The lost entries are skipped, since
// that many others already report the damage.
void Sweeps::read_logs() {
  for (auto& [driver, device] : devices_) {
    for (;;) {
      sweep::Entry& entry = device.pinned->log.entries[device.entries_read % sweep::Log::kEntries];
      const std::uint64_t number = std::atomic_ref(entry.number).load(std::memory_order_acquire);
      if (number <= device.entries_read) break;
      device.entries_read = number;
      interpret(entry);
    }
  }
}

void Sweeps::interpret(const sweep::Entry& entry) {
  const CheckedPtr block = blocks_.around(entry.first);
  if (block == nullptr) return;
  Sighting seen{
      .block = block.get(), .bytes{entry.first, entry.last + 1}, .culprit = entry.tag >> 1};
  if (entry.action == sweep::Action::Probe) {
    seen.what = seen.culprit == kNoCallSite ? "unused" : "unwritten";
    if (seen.culprit == kNoCallSite) seen.bytes = block->layout.span;
    seen.sure = seen.culprit == kNoCallSite || (entry.tag & 1) != 0;
    block->named = true;  // An unused block is reported once.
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
  // The write may have run on into poisoned free memory, whose next block would get a false alarm.
  spares_.release_all();
  forget_poison(*block->heap);
}

std::uint32_t& Sweeps::word_of(const Track& track) const {
  auto& words = devices_.at(track.queue.device).pinned->words;
  return words[track.now.track % words.size()];
}

void Sweeps::store(const Track& track, std::uint32_t value) {
  devices_.at(track.queue.device)
      .sweeper->queue_store(address_of(&word_of(track)), value, track.queue.stream);
}

std::uint32_t Sweeps::stored_by(const Track& track) const {
  return std::atomic_ref(word_of(track)).load();
}

}  // namespace gpuheap::check
