#pragma once

#include <functional>
#include <vector>

#include "base/error.hpp"

namespace gpuheap {

// What a heap has struck from its books and the driver has refused to take back. Nothing else
// remembers it, and one refusal must not keep the rest from being given back.
class PendingReleases {
 public:
  // Makes the call now, and keeps it if it fails.
  void give_back(std::function<void()> call) {
    try {
      call();
    } catch (const Error&) {
      latest_refusal_ = std::current_exception();
      refused_.push_back(std::move(call));
    }
  }

  // In their first order, so that a page is unmapped before it is released.
  void retry() {
    for (std::function<void()>& call : std::exchange(refused_, {})) give_back(std::move(call));
  }

  // Throws the driver's error if there are any.
  void require_none() const {
    if (!refused_.empty()) std::rethrow_exception(latest_refusal_);
  }

 private:
  std::vector<std::function<void()>> refused_;
  std::exception_ptr latest_refusal_;
};

// For the last chance to give something back. Two failures in a row mean a lost device.
auto trying_twice(auto step) {
  try {
    return step();
  } catch (const Error&) {
    return step();
  }
}

}  // namespace gpuheap
