#pragma once

#include <cstring>
#include <vector>

#include "driver/copies.hpp"
#include "driver/host/context.hpp"

namespace gpuheap {

class HostCopies final : public DeviceCopies {
 public:
  explicit HostCopies(HostContext& context) : context_(context) {}

  void fill(const Rows& memory, std::uint8_t value, StreamHandle stream) override {
    context_.begin_call().run(stream, [=] {
      for (std::size_t row = 0; row < memory.height; ++row) {
        std::memset(pointer_to(memory.row(row)), value, memory.width);
      }
    });
  }

  void copy(const Rows& to, const Rows& from, StreamHandle stream) override {
    context_.begin_call().run(stream, [=] { copy_rows(to, from); });
  }

  void copy_from_peer(const Rows& to, Driver& /*peer*/, const Rows& from,
                      StreamHandle stream) override {
    copy(to, from, stream);
  }

  // It waits wherever CUDA may.
  void upload_pageable(const Rows& to, Address from, StreamHandle stream) override {
    if (to.size() > kLargestInlineUpload || to.has_gaps()) {
      context_.begin_call().synchronize(stream);
      context_.throw_if_lost();
      return copy_rows(to, to.packed_at(from));
    }
    const auto* bytes = static_cast<const std::byte*>(pointer_to(from));
    context_.begin_call().run(stream, [to, kept = std::vector(bytes, bytes + to.size())] {
      copy_rows(to, to.packed_at(address_of(kept.data())));
    });
  }

 private:
  static void copy_rows(const Rows& to, const Rows& from) {
    for (std::size_t row = 0; row < to.height; ++row) {
      std::memmove(pointer_to(to.row(row)), pointer_to(from.row(row)), to.width);
    }
  }

  HostContext& context_;
};

}  // namespace gpuheap
