#pragma once

#include <cstdint>

#include "base/units.hpp"

namespace gpuheap {

// Small blocks keep to addresses of their own, so that they pin no pages between large blocks.
enum class Region : std::uint8_t { Small, Large };

// Neighbouring addresses that have memory behind them.
struct Segment {
  Span span;
  Region region;
};

}  // namespace gpuheap
