#pragma once

#include <array>

#include "check/order.hpp"

namespace gpuheap::check {

// The host memory that queued work may write, until the program knows that the work is done.
class HostWrites {
 public:
  enum class Answer : std::uint8_t { No, Perhaps, Yes };

  explicit HostWrites(const Order& order) : order_(order) {}

  void add(Span bytes, Moment moment) {
    const auto entry = written_.try_emplace({bytes.begin, moment.track}).first;
    entry->second = {is_done(*entry) ? bytes.end : std::max(bytes.end, entry->second.end),
                     moment.tick};
    if (written_.size() < next_pruning_) return;
    std::erase_if(written_, [&](const auto& each) { return is_done(each); });
    next_pruning_ = (2 * written_.size()) + kFewestToPrune;
  }

  // Nothing says how far a kernel or a function goes from its pointer.
  void add_pointer(Address pointer, Moment moment) { add({pointer, kUnlimited}, moment); }

  // A large argument has many words that look like pointers, so only the latest are kept.
  void add_possible_pointer(Address word, Moment moment) {
    possible_[possible_count_++ % possible_.size()] = {word, moment};
  }

  void add_unknown_work(Moment moment) { order_.merge(unknown_work_, moment); }

  // Whether that work writes `bytes`, which lie in `buffer`.
  Answer reach(Span bytes, Span buffer) {
    const auto is_over = [&](Moment moment) { return order_.known_done(moment); };
    if (!std::ranges::all_of(unknown_work_, is_over)) return Answer::Yes;
    bool may_look_back = false;
    for (auto next = written_.lower_bound({buffer.begin, kNoTrack});
         next != written_.end() && next->first.begin < buffer.end;) {
      if (is_done(*next)) {
        next = written_.erase(next);
        continue;
      }
      const auto& [start, extent] = *next++;
      if (bytes.overlaps({start.begin, extent.end})) return Answer::Yes;
      may_look_back |= extent.end == kUnlimited;
    }
    const auto may_point_there = [&](const std::pair<Address, Moment>& each) {
      return buffer.contains(each.first) && !is_over(each.second);
    };
    const auto words = std::span(possible_).first(std::min(possible_count_, possible_.size()));
    return may_look_back || std::ranges::any_of(words, may_point_there) ? Answer::Perhaps
                                                                        : Answer::No;
  }

 private:
  struct Start {
    Address begin = 0;
    TrackId track = kNoTrack;

    auto operator<=>(const Start&) const = default;
  };
  // The farthest end and the latest tick of the writes that have one start.
  struct Extent {
    Address end = 0;
    std::uint64_t tick = 0;
  };
  using Writes = std::map<Start, Extent>;

  [[nodiscard]] bool is_done(const Writes::value_type& entry) const {
    return order_.known_done({entry.first.track, entry.second.tick});
  }

  static constexpr std::size_t kFewestToPrune = 1024;
  static constexpr std::size_t kMostPossible = 2048;

  const Order& order_;
  Writes written_;
  std::size_t next_pruning_ = kFewestToPrune;
  std::array<std::pair<Address, Moment>, kMostPossible> possible_;
  std::size_t possible_count_ = 0;
  Clock unknown_work_;
};

}  // namespace gpuheap::check
