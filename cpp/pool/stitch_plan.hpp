#pragma once

#include "pages/page_table.hpp"
#include "pool/records.hpp"

namespace gpuheap {

// Free addresses that a request may use, and the first of the extents that make them up.
struct Run {
  Span span;
  Extent* first = nullptr;
};

struct StitchPlan {
  std::vector<Run> pieces;    // In the block's order. They meet on page boundaries.
  std::size_t shortfall = 0;  // What the runs could not supply. If not zero, the plan is void.
};

// The smallest run that holds the block alone or else, with `pages`, few runs that do together.
StitchPlan plan_block(std::vector<Run> runs, std::size_t size, std::size_t alignment,
                      const PageTable* pages);

}  // namespace gpuheap
