#pragma once

#include "driver/copies.hpp"
#include "driver/cuda/contexts.hpp"

namespace gpuheap {

class CudaCopies final : public DeviceCopies {
 public:
  explicit CudaCopies(CudaContexts& contexts) : contexts_(contexts) {}

  void fill(const Rows& memory, std::uint8_t value, StreamHandle stream) override;
  void copy(const Rows& to, const Rows& from, StreamHandle stream) override;
  void copy_from_peer(const Rows& to, Driver& peer, const Rows& from, StreamHandle stream) override;
  void upload_pageable(const Rows& to, Address from, StreamHandle stream) override;

 private:
  CudaContexts& contexts_;
};

}  // namespace gpuheap
