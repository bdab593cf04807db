#pragma once

#include "base/library.hpp"
#include "base/units.hpp"

namespace gpuheap {

// What an address is to a heap.
struct Location {
  enum class Kind : std::uint8_t {
    Elsewhere,
    Unused,  // The heap's, but freed or never handed out.
    Block,   // In a live block, or in the padding after it.
    PrivatePages,
  };

  Kind kind = Kind::Elsewhere;
  Span span;  // The bytes that may be used.
  Library library = Library::Buffers;
  std::uint64_t serial = 0;  // Blocks with the same one have the same memory.
};

}  // namespace gpuheap
