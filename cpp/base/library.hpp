#pragma once

#include <array>
#include <cstdint>

namespace gpuheap {

// Who asked for a block, and so the only one who may free it.
enum class Library : std::uint8_t {
  Buffers,   // `Heap.alloc` in Python.
  Pointers,  // `gpuheap.malloc` and the C interface.
  PyTorch,
  CuPy,
  Numba,
  CudaCore,
  NumPy,
  Cuda,  // CUDA's own calls, through the shim.
};

inline constexpr std::array kLibraryNames{"gpuheap", "malloc",    "torch", "cupy",
                                          "numba",   "cuda.core", "numpy", "cuda"};

// Whether the library, left to itself, keeps a freed block for the stream that it was made on.
// Programs lean on that, so such a block leaves its stream and library only as it would through
// cudaFree: once the whole device has passed the free.
constexpr bool caches_by_stream(Library library) {
  return library == Library::PyTorch || library == Library::CuPy || library == Library::CudaCore;
}

constexpr const char* name_of(Library library) {
  return kLibraryNames.at(static_cast<std::size_t>(library));
}

}  // namespace gpuheap
