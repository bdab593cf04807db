#pragma once

#include <memory>

#include "pool/records.hpp"

namespace gpuheap {

// A pool's caches: one for each stream that it has had to do with.
class StreamCaches {
 public:
  explicit StreamCaches(Timeline& timeline) : device_(of_first_streams(timeline)) {}

  [[nodiscard]] StreamCache* find(const StreamState& stream) const {
    return stream.slot < by_slot_.size() ? by_slot_[stream.slot].get() : nullptr;
  }
  StreamCache& of(StreamState& stream) {
    StreamCache* known = find(stream);
    return known != nullptr ? *known : add(stream);
  }
  [[nodiscard]] StreamCache& device() const { return device_; }
  [[nodiscard]] const std::vector<StreamCache*>& all() const { return all_; }

  // Drops the caches of finished streams, each after `empty` has taken its memory.
  void drop_finished(auto empty) {
    std::erase_if(all_, [&](StreamCache* cache) {
      StreamState& stream = cache->stream;
      if (!stream.finished()) return false;
      empty(*cache);
      --stream.caches;
      by_slot_[stream.slot].reset();
      return true;
    });
  }

 private:
  StreamCache& of_first_streams(Timeline& timeline) {
    of(*timeline.streams().front());
    return of(timeline.device());
  }

  [[gnu::noinline]] StreamCache& add(StreamState& stream) {
    by_slot_.resize(std::max(by_slot_.size(), stream.slot + 1));
    by_slot_[stream.slot] = std::make_unique<StreamCache>(StreamCache{stream});
    ++stream.caches;
    return *all_.emplace_back(by_slot_[stream.slot].get());
  }

  std::vector<std::unique_ptr<StreamCache>> by_slot_;
  std::vector<StreamCache*> all_;  // Oldest first.
  StreamCache& device_;
};

}  // namespace gpuheap
