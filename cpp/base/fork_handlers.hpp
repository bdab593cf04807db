#pragma once

namespace gpuheap {

// What one part of gpuheap does around a fork. Any may be null. See `runtime/forks.hpp`.
struct ForkHandlers {
  void (*before)() = nullptr;
  void (*in_parent)() = nullptr;
  void (*in_child)() = nullptr;
};

}  // namespace gpuheap
