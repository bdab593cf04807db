#include "driver/cuda/copies.hpp"

#include "driver/driver.hpp"

namespace gpuheap {
namespace {

constexpr std::size_t kLargestPitch = 2 * GiB - 1;

// CUDA's calls on rows have a limit on the pitch, and are slower than those on plain memory.
template <class OnBytes, class OnRows>
void by_shape(const Rows& to, const Rows& from, OnBytes on_bytes, OnRows on_rows) {
  if (!to.has_gaps() && !from.has_gaps()) return on_bytes(to.address, from.address, to.size());
  if (std::max(to.pitch, from.pitch) <= kLargestPitch) return on_rows();
  for (std::size_t row = 0; row < to.height; ++row) on_bytes(to.row(row), from.row(row), to.width);
}

template <class Description>
Description describe(const Rows& to, const Rows& from, CUmemorytype type) {
  Description copy{};  // NOLINT(bugprone-invalid-enum-default-initialization): set next.
  copy.dstMemoryType = copy.srcMemoryType = type;
  copy.dstDevice = to.address;
  copy.dstPitch = to.pitch;
  copy.srcDevice = from.address;
  copy.srcPitch = from.pitch;
  copy.WidthInBytes = to.width;
  copy.Height = to.height;
  return copy;
}

}  // namespace

void CudaCopies::fill(const Rows& memory, std::uint8_t value, StreamHandle stream) {
  const CudaScope scope(contexts_.of(stream));
  by_shape(
      memory, memory,
      [&](Address target, Address /*source*/, std::size_t size) {
        GPUHEAP_CUDA(cuMemsetD8Async, target, value, size, native(stream));
      },
      [&] {
        GPUHEAP_CUDA(cuMemsetD2D8Async, memory.address, memory.pitch, value, memory.width,
                     memory.height, native(stream));
      });
}

void CudaCopies::copy(const Rows& to, const Rows& from, StreamHandle stream) {
  const CudaScope scope(contexts_.of(stream));
  by_shape(
      to, from,
      [&](Address target, Address source, std::size_t size) {
        GPUHEAP_CUDA(cuMemcpyAsync, target, source, size, native(stream));
      },
      [&] {
        const auto rows = describe<CUDA_MEMCPY2D>(to, from, CU_MEMORYTYPE_UNIFIED);
        GPUHEAP_CUDA(cuMemcpy2DAsync, &rows, native(stream));
      });
}

// Mapped pages belong to no context, so without peer access CUDA must be told both.
void CudaCopies::copy_from_peer(const Rows& to, Driver& peer, const Rows& from,
                                StreamHandle stream) {
  CUcontext theirs = dynamic_cast<CudaCopies&>(peer.copies()).contexts_.primary();
  const CudaScope scope(contexts_.of(stream));
  by_shape(
      to, from,
      [&](Address target, Address source, std::size_t size) {
        GPUHEAP_CUDA(cuMemcpyPeerAsync, target, contexts_.primary(), source, theirs, size,
                     native(stream));
      },
      [&] {
        auto rows = describe<CUDA_MEMCPY3D_PEER>(to, from, CU_MEMORYTYPE_DEVICE);
        rows.dstContext = contexts_.primary();
        rows.srcContext = theirs;
        rows.dstHeight = rows.srcHeight = to.height;
        rows.Depth = 1;
        GPUHEAP_CUDA(cuMemcpy3DPeerAsync, &rows, native(stream));
      });
}

void CudaCopies::upload_pageable(const Rows& to, Address from, StreamHandle stream) {
  copy(to, to.packed_at(from), stream);
}

}  // namespace gpuheap
