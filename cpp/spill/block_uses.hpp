#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <vector>

#include "pool/records.hpp"

namespace gpuheap::spill {

// Spilling counts time in launches and copies. A step has as many whether it is fast or slow.
using Tick = std::uint64_t;

// How work has used one block. A pass is one reading or writing of all of it.
struct Use {
  Span span;
  std::uint64_t serial = 0;
  std::size_t spilled_bytes = 0;
  std::optional<Tick> born;  // Empty if it was there before the watching began.
  double passes = 0;         // Since the next.
  Tick since = 0;
  std::optional<Tick> latest;
  Tick rhythm = 0;  // The longest recent time between two uses.
  std::uint64_t latest_series = 0;

  // Passes in a tick, which is what a byte of it costs on the host.
  [[nodiscard]] double heat(Tick now) const {
    constexpr double kMostPassesOfOneUse = 32;
    const double average = passes / static_cast<double>(now - since + 1);
    return std::min(average, kMostPassesOfOneUse / static_cast<double>(idle(now) + 1));
  }
  [[nodiscard]] Tick idle(Tick now) const { return now - latest.value_or(since); }

  void touch(Tick now, double more_passes) {
    // Old passes fade, so that a change of habits shows.
    constexpr double kMostRemembered = 256;
    constexpr Tick kFading = 16;
    if (latest) rhythm = std::max(now - *latest, rhythm - (rhythm / kFading));
    latest = now;
    passes += more_passes;
    if (passes <= kMostRemembered) return;
    passes /= 2;
    since += (now - since) / 2;
  }
};

// The uses of a heap's live blocks, as far as the arguments of launches show them. They are only
// hints: a kernel may reach a block that it does not name, and name one that it does not touch.
class BlockUses {
 public:
  static constexpr std::size_t kSmallestBlock = 64 * KiB;

  [[nodiscard]] Tick now() const { return now_; }
  void tick() { ++now_; }

  // A new block is about to be written, and must not look cold until then.
  Use& add(const Block& block, bool is_new) {
    return uses_[block.address] = {.span = block.bytes(),
                                   .serial = block.serial,
                                   .born = is_new ? std::optional(now_) : std::nullopt,
                                   .passes = is_new ? 1.0 : 0.0,
                                   .since = now_};
  }

  Use* around(Address address) {
    const auto after = uses_.upper_bound(address);
    if (after == uses_.begin()) return nullptr;
    Use& use = std::prev(after)->second;
    return use.span.contains(address) ? &use : nullptr;
  }

  // The length of the job's step: what is used most rarely is used once in each. Zero if unknown.
  // The few very rarest blocks do not count, as they may be a workspace or belong to an evaluation.
  [[nodiscard]] Tick period() const {
    constexpr std::ptrdiff_t kBlocksForEachOutlier = 8;
    std::vector<Tick> rhythms;
    for (const auto& [address, use] : uses_) {
      if (use.rhythm > 0 && use.idle(now_) <= 2 * use.rhythm) rhythms.push_back(use.rhythm);
    }
    if (rhythms.empty()) return 0;
    const auto rarest = std::next(rhythms.begin(), std::ssize(rhythms) / kBlocksForEachOutlier);
    std::ranges::nth_element(rhythms, rarest, std::greater{});
    return *rarest;
  }

  std::map<Address, Use>& all() { return uses_; }

 private:
  Tick now_ = 0;
  std::map<Address, Use> uses_;
};

}  // namespace gpuheap::spill
