#pragma once

#include "platform.cuh"

namespace gpuheap::device {

GPUHEAP_INLINE u32 smaller(u32 a, u32 b) { return a < b ? a : b; }
GPUHEAP_INLINE u32 larger(u32 a, u32 b) { return a < b ? b : a; }
GPUHEAP_INLINE u32 divide_up(u32 a, u32 b) { return (a + b - 1) / b; }

GPUHEAP_INLINE u64 bit(u32 place) { return u64{1} << place; }
GPUHEAP_INLINE u64 low_bits(u32 count) { return count < 64 ? bit(count) - 1 : ~u64{0}; }
GPUHEAP_INLINE u32 highest_one(u32 bits) { return 31 - leading_zeros(bits); }
GPUHEAP_INLINE u32 lowest_one(u32 bits) { return highest_one(bits & (0 - bits)); }
GPUHEAP_INLINE u32 lowest_one(u64 bits) { return 63 - leading_zeros(bits & (0 - bits)); }

GPUHEAP_INLINE u64 rotate_down(u64 bits, u32 places) {
  return bits >> (places % 64) | bits << ((0 - places) % 64);
}

// The place of the set bit that has `n` set bits below it.
GPUHEAP_INLINE u32 nth_one(u64 bits, u32 n) {
  u32 half = static_cast<u32>(bits);
  u32 place = 0;
  if (n >= count_ones(half)) {
    n -= count_ones(half);
    half = static_cast<u32>(bits >> 32);
    place = 32;
  }
  for (u32 width = 16; width != 0; width /= 2) {
    const u32 below = count_ones(half & ((1U << width) - 1));
    if (n >= below) {
      n -= below;
      half >>= width;
      place += width;
    }
  }
  return place;
}

// How many of `lanes` come before `lane`.
GPUHEAP_INLINE u32 rank_among(u32 lanes, u32 lane) {
  return count_ones(lanes & ((1U << lane) - 1));
}

// A pseudo-random number that depends only on the two arguments, so lanes can agree on it.
GPUHEAP_INLINE u32 roll(u32 seed, u32 salt) {
  const u32 mixed = (seed + salt + 1) * 0x9E3779B1U;
  return (mixed ^ mixed >> 15) * 0x85EBCA6BU;
}

// Scales a roll to the numbers below `bound`.
GPUHEAP_INLINE u32 scale(u32 rolled, u32 bound) {
  return static_cast<u32>(u64{rolled} * bound >> 32);
}

}  // namespace gpuheap::device
