#include "check/rounds.hpp"

#include "base/error.hpp"
#include "driver/known_captures.hpp"

namespace gpuheap::check {

void Rounds::poll() {
  for (; !pending_.empty(); pending_.pop_front(), ++passed_) {
    std::erase_if(pending_.front(), [](const auto& fence) { return fence->passed(); });
    if (!pending_.front().empty()) return;
  }
}

void StreamRounds::keep_going() {
  constexpr Round kMostPending = 64;  // A stalled stream would collect events without end.
  const bool crowded = next() > kMostPending && !passed(next() - kMostPending);
  if (requested_ == next() && !crowded && !capturing()) {
    Fences fences;
    // A fence over a device costs far more than one for each stream that has had work.
    if ((watching_ && !missed_work_ && fence_tracks(fences)) || fence_devices(fences)) {
      std::ranges::move(std::exchange(of_destroyed_, {}), std::back_inserter(fences));
      for (auto& [id, track] : order_.tracks()) track.unfenced = false;
      missed_work_ = !watching_;
      begin(std::move(fences));
    }
  }
  poll();
}

bool StreamRounds::fence_tracks(Fences& fences) {
  for (const auto& [id, track] : order_.tracks()) {
    if (!track.unfenced) continue;
    std::unique_ptr<Fence> fence;
    // It fails for a stream of another context than the heap's.
    if (track.can_be_named()) {
      ignoring_errors([&] { fence = track.queue.device->streams().fence(track.queue.stream); });
    }
    if (fence == nullptr) return false;
    fences.push_back(std::move(fence));
  }
  return true;
}

bool StreamRounds::fence_devices(Fences& fences) {
  for (Driver* driver : devices_) {
    fences.push_back(driver->captures().fence_device());
    if (fences.back() == nullptr) return false;
  }
  return true;
}

void StreamRounds::will_destroy(const Track& track) {
  if (!track.unfenced || !watching_) return;
  std::unique_ptr<Fence> last;
  ignoring_errors([&] { last = track.queue.device->streams().fence(track.queue.stream); });
  if (last == nullptr) {
    missed_work_ = true;
    return;
  }
  std::erase_if(of_destroyed_, [](const auto& fence) { return fence->passed(); });
  of_destroyed_.push_back(std::move(last));
}

bool StreamRounds::capturing() const {
  if (watching_) return captures_ > 0;
  return std::ranges::any_of(devices_, [](Driver* each) { return each->captures().any_open(); });
}

void StreamRounds::set_watching(bool watching) {
  watching_ = watching;
  missed_work_ = true;
  captures_ = 0;
}

}  // namespace gpuheap::check
