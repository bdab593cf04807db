#pragma once

#include <map>

#include "base/units.hpp"

namespace gpuheap::check {

// What is known of each capture, graph and executable graph, by its number.
template <class Facts>
class ByGraph {
 public:
  Facts& operator[](Address graph) { return known_[graph]; }

  [[nodiscard]] const Facts* find(Address graph) const {
    const auto found = known_.find(graph);
    return found != known_.end() ? &found->second : nullptr;
  }

  // A graph that is made from an unknown one is unknown too.
  void copy(Address graph, Address from) {
    known_.erase(graph);
    if (const Facts* source = find(from)) known_.emplace(graph, *source);
  }

  void clear() { known_.clear(); }

 private:
  std::map<Address, Facts> known_;
};

}  // namespace gpuheap::check
