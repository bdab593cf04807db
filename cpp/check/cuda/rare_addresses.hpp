#pragma once

// The checker changes a word of a kernel's arguments that equals a freed block's address. But the
// upper half of a word may be a real integer, beside a lower half that is left over from an earlier
// pointer. CUDA's own addresses have an upper half such as 3, and so has a matrix's stride. So
// under the checker the heap asks for addresses whose upper half is no everyday number.

#include <atomic>

#include "base/units.hpp"

namespace gpuheap {

inline bool is_rare(Address address) { return address >> 32 > 16384; }

// A wish, which the driver may ignore. They lie between a Linux process's heap and its mappings.
inline Address next_rare_address(std::size_t size) {
  constexpr Address kFirst = Address{0x6B35} << 32;
  constexpr std::size_t kWindow = 2048 * GiB;
  constexpr std::size_t kDriversUnit = 32 * MiB;
  static std::atomic<std::size_t> given{0};
  return kFirst + (given.fetch_add(round_up(size, kDriversUnit)) % kWindow);
}

}  // namespace gpuheap
