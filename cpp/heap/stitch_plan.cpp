#include "heap/stitch_plan.hpp"

#include <algorithm>

namespace gpuheap {

StitchPlan plan_block(std::vector<Run> runs, std::size_t size, std::size_t alignment,
                      const PageTable* pages) {
  const auto length = [](const Run& run) { return run.span.size(); };
  std::ranges::sort(runs, {},
                    [&](const Run& run) { return std::pair(length(run), run.span.begin); });

  StitchPlan plan{.pieces = {}, .shortfall = size};
  // Only the first piece may begin inside a page, and only the last may end inside one.
  const auto begin_in = [&](const Run& run) {
    return plan.pieces.empty() ? round_up(run.span.begin, alignment)
                               : pages->ceiling(run.span.begin);
  };
  for (; !runs.empty(); runs.pop_back()) {
    for (auto last = std::ranges::lower_bound(runs, plan.shortfall, {}, length); last != runs.end();
         ++last) {
      const Address begin = begin_in(*last);
      if (begin + plan.shortfall > last->span.end) continue;
      plan.pieces.push_back({{begin, begin + plan.shortfall}, last->first});
      plan.shortfall = 0;
      return plan;
    }
    if (pages == nullptr) break;
    const Run& longest = runs.back();
    const Span piece{begin_in(longest), pages->floor(longest.span.end)};
    if (piece.begin >= piece.end) continue;
    plan.pieces.push_back({piece, longest.first});
    plan.shortfall -= piece.size();
  }
  return plan;
}

}  // namespace gpuheap
