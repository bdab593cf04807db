#pragma once

// Whether a copy or fill of rows runs past the end of a block from cudaMalloc. See `overruns`.

#include <array>
#include <cstring>

#include "frontends/shim/allocations.hpp"
#include "frontends/shim/batches.hpp"
#include "frontends/shim/hooks.hpp"

namespace gpuheap::shim {

// The driver takes a pitch or a height of zero for rows or slices with no gaps between them.
inline bool rows_overrun(CUdeviceptr base, std::size_t pitch, std::size_t end_in_row,
                         std::size_t rows) {
  return end_in_row != 0 && rows != 0 &&
         overruns(base, ((rows - 1) * (pitch != 0 ? pitch : end_in_row)) + end_in_row);
}

// For any of CUDA's descriptions of a copy in two or three dimensions.
inline bool rows_overrun(const auto* copy) {
  if (copy == nullptr || copy->WidthInBytes == 0 || copy->Height == 0) return false;
  std::size_t rows_from = copy->srcY + copy->Height;
  std::size_t rows_to = copy->dstY + copy->Height;
  if constexpr (requires { copy->Depth; }) {
    if (copy->Depth == 0) return false;
    rows_from +=
        (copy->srcZ + copy->Depth - 1) * (copy->srcHeight != 0 ? copy->srcHeight : rows_from);
    rows_to += (copy->dstZ + copy->Depth - 1) * (copy->dstHeight != 0 ? copy->dstHeight : rows_to);
  }
  const auto has_address = [](CUmemorytype type) {
    return type == CU_MEMORYTYPE_DEVICE || type == CU_MEMORYTYPE_UNIFIED;
  };
  return (has_address(copy->srcMemoryType) &&
          rows_overrun(copy->srcDevice, copy->srcPitch, copy->srcXInBytes + copy->WidthInBytes,
                       rows_from)) ||
         (has_address(copy->dstMemoryType) &&
          rows_overrun(copy->dstDevice, copy->dstPitch, copy->dstXInBytes + copy->WidthInBytes,
                       rows_to));
}

template <class Fill>
  requires requires { &Fill::elementSize; }
bool rows_overrun(const Fill* fill) {
  return fill != nullptr &&
         rows_overrun(fill->dst, fill->pitch, fill->width * fill->elementSize, fill->height);
}

inline bool rows_overrun(const CUgraphNodeParams* node) {
  if (node == nullptr) return false;
  if (node->type == CU_GRAPH_NODE_TYPE_MEMCPY) return rows_overrun(&node->memcpy.copyParams);
  if (node->type == CU_GRAPH_NODE_TYPE_MEMSET) return rows_overrun(&node->memset);
  if (node->type != CopyBatch::kNodeType) return false;
  CopyBatch batch{};
  std::memcpy(&batch, node->reserved1, sizeof batch);
  return first_overrun(batch).has_value();
}

// The call's argument at that place describes a node, which may be refused.
template <class Description, std::size_t kPlace>
CUresult set_checked_node(const Original& original, Word a, Word b, Word c, Word d, Word e,
                          Word f) {
  const auto* description =
      reinterpret_cast<const Description*>(std::array{a, b, c, d, e, f}[kPlace]);
  return rows_overrun(description) ? CUDA_ERROR_INVALID_VALUE
                                   : set_node(original, a, b, c, d, e, f);
}
inline constexpr auto add_copy_node = set_checked_node<CUDA_MEMCPY3D, 4>;
inline constexpr auto change_copy_node = set_checked_node<CUDA_MEMCPY3D, 1>;
inline constexpr auto update_copy_node = set_checked_node<CUDA_MEMCPY3D, 2>;
inline constexpr auto add_fill_node = set_checked_node<CUDA_MEMSET_NODE_PARAMS, 4>;
inline constexpr auto change_fill_node = set_checked_node<CUDA_MEMSET_NODE_PARAMS, 1>;
inline constexpr auto update_fill_node = set_checked_node<CUDA_MEMSET_NODE_PARAMS, 2>;

}  // namespace gpuheap::shim
