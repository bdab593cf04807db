// The CUDA driver: pinned memory, copies and fills.

#include <array>

#include "driver/cuda_driver.hpp"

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

std::optional<Address> CudaDriver::allocate_pinned(std::size_t size) {
  const CudaScope scope(context());
  void* memory = nullptr;
  const CUresult result = cuda().cuMemHostAlloc(&memory, size, CU_MEMHOSTALLOC_PORTABLE);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return std::nullopt;
  check(result, "cuMemHostAlloc");
  return address_of(memory);
}

void CudaDriver::free_pinned(Span memory) {
  const CudaScope scope(context());
  GPUHEAP_CUDA(cuMemFreeHost, pointer_to(memory.begin));
}

KnownMemory CudaDriver::identify(Address address) {
  check_not_forked();
  std::array asked{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                   CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  unsigned type = 0;
  unsigned managed = 0;
  int device = 0;
  CUdeviceptr start = 0;
  std::size_t size = 0;
  std::array<void*, asked.size()> answers{&type, &managed, &device, &start, &size};
  GPUHEAP_CUDA(cuPointerGetAttributes, asked.size(), asked.data(), answers.data(), address);
  using enum KnownMemory::Kind;
  if (type == 0) return {};
  const KnownMemory::Kind kind = type == CU_MEMORYTYPE_HOST ? Pinned : OnDevice;
  return {managed != 0 ? Managed : kind, device, {start, start + size}};
}

void CudaDriver::fill(const Rows& memory, std::uint8_t value, StreamHandle stream) {
  const CudaScope scope(context_of(stream));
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

void CudaDriver::copy(const Rows& to, const Rows& from, StreamHandle stream) {
  const CudaScope scope(context_of(stream));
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
void CudaDriver::copy_from_peer(const Rows& to, Driver& peer, const Rows& from,
                                StreamHandle stream) {
  CUcontext theirs = dynamic_cast<CudaDriver&>(peer).context();
  const CudaScope scope(context_of(stream));
  by_shape(
      to, from,
      [&](Address target, Address source, std::size_t size) {
        GPUHEAP_CUDA(cuMemcpyPeerAsync, target, context(), source, theirs, size, native(stream));
      },
      [&] {
        auto rows = describe<CUDA_MEMCPY3D_PEER>(to, from, CU_MEMORYTYPE_DEVICE);
        rows.dstContext = context();
        rows.srcContext = theirs;
        rows.dstHeight = rows.srcHeight = to.height;
        rows.Depth = 1;
        GPUHEAP_CUDA(cuMemcpy3DPeerAsync, &rows, native(stream));
      });
}

void CudaDriver::upload_pageable(const Rows& to, Address from, StreamHandle stream) {
  copy(to, to.packed_at(from), stream);
}

}  // namespace gpuheap
