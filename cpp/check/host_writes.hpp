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
    written_[{bytes.begin, bytes.end, moment.track}] = moment.tick;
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
    for (auto next = written_.lower_bound({buffer.begin});
         next != written_.end() && next->first.begin < buffer.end;) {
      if (is_done(*next)) {
        next = written_.erase(next);
        continue;
      }
      const Write write = (next++)->first;
      if (bytes.overlaps({write.begin, write.end})) return Answer::Yes;
      may_look_back |= write.end == kUnlimited;
    }
    const auto may_point_there = [&](const std::pair<Address, Moment>& each) {
      return buffer.contains(each.first) && !is_over(each.second);
    };
    const auto words = std::span(possible_).first(std::min(possible_count_, possible_.size()));
    return may_look_back || std::ranges::any_of(words, may_point_there) ? Answer::Perhaps
                                                                        : Answer::No;
  }

 private:
  struct Write {
    Address begin = 0;
    Address end = 0;
    TrackId track = kNoTrack;

    auto operator<=>(const Write&) const = default;
  };
  using Ticks = std::map<Write, std::uint64_t>;

  [[nodiscard]] bool is_done(const Ticks::value_type& entry) const {
    return order_.known_done({entry.first.track, entry.second});
  }

  static constexpr std::size_t kFewestToPrune = 1024;
  static constexpr std::size_t kMostPossible = 2048;

  const Order& order_;
  Ticks written_;
  std::size_t next_pruning_ = kFewestToPrune;
  std::array<std::pair<Address, Moment>, kMostPossible> possible_;
  std::size_t possible_count_ = 0;
  Clock unknown_work_;
};

}  // namespace gpuheap::check
