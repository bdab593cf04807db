#pragma once

#include <string>
#include <string_view>

namespace gpuheap {

struct NvidiaLibrary {
  std::string_view file;  // How its name begins.
  std::string blocks;     // The name of its own blocks, which gpuheap/_analysis/names.py explains.
  bool computes_on_host = false;  // All that it uploads is from a workspace of its own.
};

// The one of NVIDIA's libraries that has made the present call to CUDA, which a Python stack does
// not show. If one has called another, it is the outer one. Null for any other caller. It unwinds
// the stack, and so takes tens of microseconds.
const NvidiaLibrary* calling_library();

}  // namespace gpuheap
