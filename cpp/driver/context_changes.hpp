#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

namespace gpuheap {

inline std::array<std::recursive_mutex, 64> locks_of_contexts;

// It is held while a CUDA context of the device ends, and by a thread of gpuheap's own that uses
// one. An ending context waits for its work, and that may wait for a thread on another device.
inline std::recursive_mutex& context_changes(int device) {
  return locks_of_contexts[static_cast<unsigned>(device) % locks_of_contexts.size()];
}

// The scope in which the program may end a context of the device.
class ContextEnd {
 public:
  explicit ContextEnd(int device) : lock_(context_changes(device)) { ++under_way_; }
  ContextEnd(const ContextEnd&) = delete;
  ContextEnd& operator=(const ContextEnd&) = delete;
  ~ContextEnd() { --under_way_; }

  static bool any_is_under_way() { return under_way_ > 0; }

 private:
  static inline std::atomic<int> under_way_{0};
  std::lock_guard<std::recursive_mutex> lock_;
};

// Empty if a context is ending now, or another of gpuheap's threads keeps one.
inline std::optional<std::vector<std::unique_lock<std::recursive_mutex>>> try_to_keep_contexts_of(
    const std::vector<int>& devices) {
  std::vector<std::unique_lock<std::recursive_mutex>> locks;
  for (const int device : devices) {
    if (!locks.emplace_back(context_changes(device), std::try_to_lock)) return std::nullopt;
  }
  return locks;
}

}  // namespace gpuheap
