#include "transfer/staging.hpp"

#include <bit>
#include <deque>

#include "base/error.hpp"
#include "pinned/pinned_heap.hpp"
#include "runtime/runtime.hpp"
#include "transfer/copy_threads.hpp"

namespace gpuheap {
namespace {

// Even a small download passes through a pinned chunk. That is slower than `cudaMemcpy` after a
// pause, but up to 1.4 times as fast when downloads follow each other.
constexpr std::size_t kLargestUndivided = 512 * KiB;
constexpr std::size_t kSmallestChunk = 256 * KiB;
constexpr std::size_t kChunksPerTransfer = 4;
// Enough to keep the bus busy, and few enough to stay in the processor's cache.
constexpr std::size_t kChunksInFlight = 3;
// An upload of up to this size is staged whole, so that it need not wait for its stream.
constexpr std::size_t kLargestUnwaitingUpload = 64 * MiB;

// The next chunk of a transfer that has come as far as `offset`: whole rows, or part of one.
Rows chunk_at(const Rows& all, std::size_t offset) {
  if (all.size() <= kLargestUndivided) return all;
  const std::size_t most =
      std::clamp(std::bit_floor(all.size() / kChunksPerTransfer), kSmallestChunk, kLargestChunk);
  if (!all.has_gaps()) return {all.address + offset, std::min(most, all.size() - offset)};
  const std::size_t row = offset / all.width;
  const std::size_t column = offset % all.width;
  if (all.width > most) return {all.row(row) + column, std::min(most, all.width - column)};
  return {all.row(row), all.width, std::min(most / all.width, all.height - row), all.pitch};
}

// Staging memory for one chunk. It is empty if there is none to be had.
class Slot {
 public:
  Slot(Driver& device, std::size_t nbytes)
      : device_(device),
        heap_(runtime().staging_heap(kind_of(device))),
        address_(heap_.try_allocate(nbytes, &device)) {}
  Slot(const Slot&) = delete;
  Slot& operator=(const Slot&) = delete;
  ~Slot() { heap_.free(address_); }

  [[nodiscard]] Address address() const { return address_; }

  // Queues a copy to or from the slot, which is not reused until the fence has passed.
  std::shared_ptr<Fence> copy(const Rows& to, const Rows& from, StreamHandle stream) {
    Rollback wait_instead([&] { device_.streams().synchronize(stream); });
    device_.copies().copy(to, from, stream);
    std::shared_ptr<Fence> fence = fence_or_graph(device_, stream);
    heap_.keep_until(address_, fence);
    wait_instead.dismiss();
    return fence;
  }

 private:
  Driver& device_;
  PinnedHeap& heap_;
  Address address_;
};

// Null if there is no staging memory.
std::shared_ptr<Fence> stage(Driver& device, const Rows& to, Address from, StreamHandle stream) {
  Slot slot(device, to.size());
  if (slot.address() == 0) return nullptr;
  copy_in_parallel(slot.address(), from, to.size(), NextReader::Device);
  return slot.copy(to, to.packed_at(slot.address()), stream);
}

struct ArrivingChunk {
  ArrivingChunk(Driver& device, Span target) : to(target), slot(device, target.size()) {}

  Span to;
  Slot slot;
  std::shared_ptr<Fence> arrived;
};

}  // namespace

void upload_staged(Driver& device, const Rows& to, Address from, StreamHandle stream) {
  std::deque<std::shared_ptr<Fence>> in_flight;
  for (std::size_t offset = 0; offset < to.size();) {
    const Rows chunk = chunk_at(to, offset);
    if (to.size() > kLargestUnwaitingUpload && in_flight.size() == kChunksInFlight) {
      in_flight.front()->wait();
      in_flight.pop_front();
    }
    std::shared_ptr<Fence> fence = stage(device, chunk, from + offset, stream);
    if (fence == nullptr) {
      device.streams().synchronize(stream);  // Which frees what this stream's earlier uploads hold.
      fence = stage(device, chunk, from + offset, stream);
    }
    if (fence != nullptr) {
      in_flight.push_back(std::move(fence));
    } else {
      device.copies().upload_pageable(chunk, from + offset, stream);
    }
    offset += chunk.size();
  }
}

void download_directly(Address to, Driver& device, const Rows& from, StreamHandle stream) {
  // The caller may free `to` next.
  Rollback wait_again([&] { device.streams().synchronize(stream); });
  device.copies().copy(from.packed_at(to), from, stream);
  device.streams().synchronize(stream);
  wait_again.dismiss();
}

void download_staged(Address to, Driver& device, const Rows& from, StreamHandle stream) {
  // With nothing to overlap, the stream's own wait does for a fence.
  if (from.size() <= kLargestUndivided) {
    const Slot slot(device, from.size());
    if (slot.address() == 0) return download_directly(to, device, from, stream);
    download_directly(slot.address(), device, from, stream);
    return copy_in_parallel(to, slot.address(), from.size(), NextReader::Host);
  }
  wake_copy_threads_for(chunk_at(from, 0).size(), NextReader::Host);
  std::deque<ArrivingChunk> in_flight;
  const auto deliver_oldest = [&] {
    const ArrivingChunk& oldest = in_flight.front();
    oldest.arrived->wait();
    copy_in_parallel(oldest.to.begin, oldest.slot.address(), oldest.to.size(), NextReader::Host);
    in_flight.pop_front();
  };
  for (std::size_t offset = 0; offset < from.size();) {
    const Rows chunk = chunk_at(from, offset);
    if (in_flight.size() == kChunksInFlight) deliver_oldest();
    const Span target{to + offset, to + offset + chunk.size()};
    ArrivingChunk& next = in_flight.emplace_back(device, target);
    if (next.slot.address() != 0) {
      next.arrived = next.slot.copy(chunk.packed_at(next.slot.address()), chunk, stream);
    } else {
      in_flight.pop_back();
      download_directly(target.begin, device, chunk, stream);
    }
    offset += chunk.size();
  }
  while (!in_flight.empty()) deliver_oldest();
}

}  // namespace gpuheap
