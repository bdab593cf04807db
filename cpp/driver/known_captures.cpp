#include "driver/known_captures.hpp"

#include <mutex>

namespace gpuheap {

void KnownCaptures::add_stream(StreamHandle stream) {
  const std::lock_guard guard(lock_);
  streams_.insert(stream);
}

void KnownCaptures::remove_stream(StreamHandle stream) {
  const std::lock_guard guard(lock_);
  streams_.erase(stream);
}

KnownCaptures::Capture KnownCaptures::follow(StreamHandle stream, CaptureId id) {
  const std::lock_guard guard(lock_);
  drop_ended();
  for (const Capture& capture : open_) {
    if (capture.id == id && capture.stream == stream) return capture;
  }
  open_.push_back({id, stream, driver_.watch_capture(stream)});
  following_ = true;
  return open_.back();
}

std::optional<KnownCaptures::Capture> KnownCaptures::find_open(StreamHandle stream) {
  const std::lock_guard guard(lock_);
  drop_ended();
  const auto found = std::ranges::find(open_, stream, &Capture::stream);
  return found == open_.end() ? std::nullopt : std::optional(*found);
}

bool KnownCaptures::any_open() {
  const std::lock_guard guard(lock_);
  drop_ended();
  return announced() || !open_.empty() || std::ranges::any_of(streams_, [&](StreamHandle stream) {
           return driver_.capture_id(stream) != kNoCapture;
         });
}

void KnownCaptures::drop_ended() {
  for (std::size_t i = open_.size(); i-- > 0;) {
    if (open_[i].watch->capturing()) continue;
    std::swap(open_[i], open_.back());
    open_.pop_back();
  }
  following_ = !open_.empty();
}

}  // namespace gpuheap
