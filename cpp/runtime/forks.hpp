#pragma once

#include <mutex>
#include <ranges>
#include <vector>

#include "base/fork_handlers.hpp"
#include "base/spin_lock.hpp"

namespace gpuheap {

// Takes all of gpuheap through a fork, in a fixed order. A part may rest on those that were added
// before it: it takes its locks before they do, and restarts in the child after they have.
class Forks {
 public:
  void add(const ForkHandlers& part) {
    const std::lock_guard guard(lock_);
    parts_.push_back(part);
  }

  void before() {
    lock_.lock();
    for (const ForkHandlers& part : std::views::reverse(parts_)) {
      if (part.before != nullptr) part.before();
    }
  }
  void in_parent() { finish(&ForkHandlers::in_parent); }
  void in_child() { finish(&ForkHandlers::in_child); }

 private:
  void finish(void (*ForkHandlers::*handler)()) {
    for (const ForkHandlers& part : parts_) {
      if (part.*handler != nullptr) (part.*handler)();
    }
    lock_.unlock();
  }

  SpinLock lock_;
  std::vector<ForkHandlers> parts_;
};

}  // namespace gpuheap
