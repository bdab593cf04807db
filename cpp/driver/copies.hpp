#pragma once

#include "base/rows.hpp"
#include "driver/streams.hpp"

namespace gpuheap {

class Driver;

// CUDA puts an upload of up to this size into the stream's own queue, and so never waits for it.
inline constexpr std::size_t kLargestInlineUpload = 64 * KiB;

// Queues fills and copies on a stream. Both ends of a copy have the same shape.
class DeviceCopies {
 public:
  virtual ~DeviceCopies() = default;

  virtual void fill(const Rows& memory, std::uint8_t value, StreamHandle stream) = 0;
  // Into pageable memory it may wait for the stream. It does not read pageable memory.
  virtual void copy(const Rows& to, const Rows& from, StreamHandle stream) = 0;
  virtual void copy_from_peer(const Rows& to, Driver& peer, const Rows& from,
                              StreamHandle stream) = 0;
  // The source is read before this returns, for which it may wait for the stream, unless the rows
  // have no gaps and fit `kLargestInlineUpload`.
  virtual void upload_pageable(const Rows& to, Address from, StreamHandle stream) = 0;
};

}  // namespace gpuheap
