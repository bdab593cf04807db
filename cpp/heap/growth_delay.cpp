#include "heap/growth_delay.hpp"

#include <utility>

namespace gpuheap {
namespace {

constexpr std::size_t kSmallestStake = 64 * MiB;
constexpr std::chrono::microseconds kForEachMiB{50};
constexpr std::chrono::milliseconds kLongest{250};
constexpr std::size_t kBlocksAhead = 4;

// Numba names no stream, so its blocks count as every stream's.
std::size_t bytes_at_stake(const Pool& pool, const Request& request) {
  const auto same_stream = [&](const StreamState& stream) {
    return request.stream.kind == StreamKind::Device ||
           std::max(stream.handle, kLegacyStream) == std::max(request.stream.handle, kLegacyStream);
  };
  std::size_t bytes = pool.caches().device().parked_bytes;
  // A loop of Numba's may run a few blocks ahead of the device, or it could never overlap with it.
  if (request.library == Library::Numba && bytes / kBlocksAhead < request.nbytes) bytes = 0;
  for (const StreamCache* cache : pool.caches().all()) {
    const StreamState& stream = cache->stream;
    const bool pending = stream.last_free > stream.horizon();
    if (pending && stream.owner != request.library && same_stream(stream))
      bytes += cache->free_bytes;
  }
  return bytes;
}

}  // namespace

GrowthDelay::Clock::duration GrowthDelay::for_request(const Pool& pool, const Request& request) {
  const Epoch progress = pool.caches().device().stream.passed;
  if (std::exchange(device_progress_, progress) != progress) paid_off();
  const std::size_t bytes = bytes_at_stake(pool, request);
  if (bytes < kSmallestStake) return {};
  const auto mebibytes = static_cast<long>(bytes / MiB);
  return std::min<Clock::duration>(mebibytes * kForEachMiB, kLongest) - spent_in_vain_;
}

}  // namespace gpuheap
