#pragma once

// Copies and fills, which wait for their stream where CUDA's do. The many forms of each are told
// apart by the names of their parameters.

#include <bit>
#include <cstdio>

#include "memory.hpp"

namespace simulated {

// Those that take no stream use the default one.
template <class Parameters>
Stream& stream_in(const Parameters& p) {
  require_context();
  if constexpr (requires { p.hStream; }) return stream_of(p.hStream);
  return stream_of(nullptr);
}

template <class Parameters>
void copy(const Parameters& p, auto target, auto source, std::size_t size) {
  constexpr std::size_t kLargestInlineUpload = 64 << 10;
  const auto to = std::bit_cast<CUdeviceptr>(target), from = std::bit_cast<CUdeviceptr>(source);
  Stream& stream = stream_in(p);
  const bool to_pageable = mapping_around(to) == nullptr;
  const bool from_pageable = mapping_around(from) == nullptr;
  require((to_pageable || is_mapped(to, size)) && (from_pageable || is_mapped(from, size)));
  if (to_pageable || (from_pageable && size > kLargestInlineUpload)) {
    wait_for(point_to_wait_for(stream));
  }
  if (to_pageable) {
    std::memcpy(bytes_at(to), bytes_at(from), size);
  } else if (from_pageable) {
    enqueue(stream, [=, staged = std::string(bytes_at(from), size)] {
      staged.copy(touch(to, size), size);
    });
  } else {
    enqueue(stream, [=] { std::memmove(touch(to, size), touch(from, size), size); });
    const bool to_host = mapping_around(to)->second.type == CU_MEMORYTYPE_HOST;
    const bool from_host = mapping_around(from)->second.type == CU_MEMORYTYPE_HOST;
    const bool waits = requires { p.hStream; } ? to_host && from_host && stream.capture == nullptr
                                               : to_host || from_host;
    if (waits) wait_for(point_to_wait_for(stream));
  }
}

template <class Parameters>
  requires std::same_as<decltype(Parameters::ByteCount), std::size_t> &&
           (!requires(Parameters p) { p.srcArray; }) && (!requires(Parameters p) { p.dstArray; })
void answer(const Parameters& p) {
  if constexpr (requires { p.dst; }) copy(p, p.dst, p.src, p.ByteCount);
  if constexpr (requires { p.srcHost; }) copy(p, p.dstDevice, p.srcHost, p.ByteCount);
  if constexpr (requires { p.dstHost; }) copy(p, p.dstHost, p.srcDevice, p.ByteCount);
  if constexpr (requires { p.dstDevice + p.srcDevice; }) {
    copy(p, p.dstDevice, p.srcDevice, p.ByteCount);
  }
}

// Only from device to device, and one slice deep.
template <class Parameters>
void copy_rows(const Parameters& p) {
  const auto& c = *p.pCopy;
  for (std::size_t row = 0; row < c.Height; ++row) {
    copy(p, c.dstDevice + (c.dstY + row) * c.dstPitch + c.dstXInBytes,
         c.srcDevice + (c.srcY + row) * c.srcPitch + c.srcXInBytes, c.WidthInBytes);
  }
}

template <class Parameters>
  requires requires(Parameters p) { p.pCopy->WidthInBytes; }
void answer(const Parameters& p) {
  copy_rows(p);
}

// Copies between devices print each end as address@device, so that a test sees their contexts.
inline void answer(const cuMemcpyPeerAsync_params& p) {
  std::printf("%llu@%d <- %llu@%d, %zu on %zu\n", p.dstDevice, context_of(p.dstContext)->device,
              p.srcDevice, context_of(p.srcContext)->device, p.ByteCount,
              std::bit_cast<std::size_t>(p.hStream));
  copy(p, p.dstDevice, p.srcDevice, p.ByteCount);
}

inline void answer(const cuMemcpy3DPeerAsync_params& p) {
  const CUDA_MEMCPY3D_PEER& c = *p.pCopy;
  require(c.dstMemoryType == CU_MEMORYTYPE_DEVICE && c.srcMemoryType == CU_MEMORYTYPE_DEVICE);
  require((c.dstXInBytes | c.dstY | c.dstZ | c.dstLOD) == 0);
  require((c.srcXInBytes | c.srcY | c.srcZ | c.srcLOD) == 0);
  require(std::min(c.dstPitch, c.srcPitch) >= c.WidthInBytes);
  require(std::min(c.dstHeight, c.srcHeight) >= c.Height && c.Depth == 1);
  std::printf("%llu@%d by %zu <- %llu@%d by %zu, %zux%zu on %zu\n", c.dstDevice,
              context_of(c.dstContext)->device, c.dstPitch, c.srcDevice,
              context_of(c.srcContext)->device, c.srcPitch, c.WidthInBytes, c.Height,
              std::bit_cast<std::size_t>(p.hStream));
  copy_rows(p);
}

inline int fills = 0;

template <class Parameters>
void fill(const Parameters& p, CUdeviceptr to, std::size_t count) {
  ++fills;
  const auto fill_with = [&]<class Element>(Element value) {
    const std::size_t size = count * sizeof value;
    require(is_mapped(to, size) && to % sizeof value == 0);
    enqueue(stream_in(p),
            [=] { std::fill_n(reinterpret_cast<Element*>(touch(to, size)), count, value); });
  };
  if constexpr (requires { p.uc; }) fill_with(p.uc);
  if constexpr (requires { p.us; }) fill_with(p.us);
  if constexpr (requires { p.ui; }) fill_with(p.ui);
}

template <class Parameters>
  requires requires(Parameters p) { p.N; }
void answer(const Parameters& p) {
  fill(p, p.dstDevice, p.N);
}

template <class Parameters>
  requires requires(Parameters p) { p.Width; }
void answer(const Parameters& p) {
  for (std::size_t row = 0; row < p.Height; ++row) fill(p, p.dstDevice + row * p.dstPitch, p.Width);
}

inline void answer(const cuStreamWriteValue32_v2_params& p) {
  require_context();
  require(p.flags == 0 && is_mapped(p.addr, sizeof p.value));
  enqueue(stream_of(p.stream), [p] {
    auto* word = reinterpret_cast<cuuint32_t*>(touch(p.addr, sizeof p.value));
    __atomic_store_n(word, p.value, __ATOMIC_RELEASE);
  });
}

}  // namespace simulated

extern "C" int simulatedFills() {
  const std::lock_guard guard(simulated::mutex);
  return simulated::fills;
}
