#pragma once

#include "driver/copies.hpp"
#include "driver/host/context.hpp"

namespace gpuheap {

class HostCopies final : public DeviceCopies {
 public:
  explicit HostCopies(HostContext& context) : context_(context) {}

  void fill(const Rows& memory, std::uint8_t value, StreamHandle stream) override;
  void copy(const Rows& to, const Rows& from, StreamHandle stream) override;
  void copy_from_peer(const Rows& to, Driver& peer, const Rows& from, StreamHandle stream) override;
  void upload_pageable(const Rows& to, Address from, StreamHandle stream) override;

 private:
  HostContext& context_;
};

}  // namespace gpuheap
