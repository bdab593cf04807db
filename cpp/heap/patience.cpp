#include "heap/patience.hpp"

#include <utility>

namespace gpuheap {
namespace {

constexpr std::size_t kSmallestStake = 64 * MiB;
constexpr std::chrono::microseconds kForEachMiB{50};
constexpr std::chrono::milliseconds kLongest{250};
constexpr std::size_t kBlocksAhead = 4;

// Numba names no stream, so its blocks count as every stream's.
std::size_t bytes_at_stake(Timeline& timeline, const Request& request) {
  const auto same_stream = [&](const Lane& lane) {
    return request.stream.kind == StreamKind::Device ||
           std::max(lane.stream, kLegacyStream) == std::max(request.stream.handle, kLegacyStream);
  };
  std::size_t bytes = timeline.device_lane().parked_bytes;
  // A loop of Numba's may run a few blocks ahead of the device, or it could never overlap with it.
  if (request.library == Library::Numba && bytes / kBlocksAhead < request.nbytes) bytes = 0;
  for (const Lane* lane : timeline.lanes()) {
    const bool pending = lane->last_free > Timeline::horizon(*lane);
    if (pending && lane->owner != request.library && same_stream(*lane)) bytes += lane->free_bytes;
  }
  return bytes;
}

}  // namespace

Patience::Clock::duration Patience::for_request(Timeline& timeline, const Request& request) {
  const Epoch progress = timeline.device_lane().passed;
  if (std::exchange(device_progress_, progress) != progress) paid_off();
  const std::size_t bytes = bytes_at_stake(timeline, request);
  if (bytes < kSmallestStake) return {};
  const auto mebibytes = static_cast<long>(bytes / MiB);
  return std::min<Clock::duration>(mebibytes * kForEachMiB, kLongest) - spent_in_vain_;
}

}  // namespace gpuheap
