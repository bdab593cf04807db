// Saying why a request failed.

#include "base/error.hpp"
#include "heap/heap.hpp"
#include "heap/pressure.hpp"

namespace gpuheap {

std::string Heap::explain_shortage(std::size_t nbytes, const std::string& headline) {
  std::string text = headline;
  // Whatever goes wrong with the details, the program must get the error that it can handle.
  if (const ShortageExplainer* explain = shortage_explainer()) {
    ignoring_errors([&] { text = (*explain)(*this, text); });
  }
  journal::note({.nbytes = nbytes, .op = Op::OutOfMemory}, &text);
  return text;
}

std::string Heap::state_shortage(std::size_t nbytes, std::size_t ceiling) {
  const Stats now = stats();
  const std::size_t allowed = std::min(limit(), ceiling);
  const std::size_t total = driver_.info().total_bytes;
  std::string text = "Out of memory on device " + std::to_string(driver_.device()) +
                     ": asked for " + format_size(nbytes) + ", and ";
  std::string refusal;
  if (const std::lock_guard guard(lock_); allocator_ != nullptr) {
    refusal = std::exchange(allocator_->driver_refusal, {});
  }
  if (!refusal.empty()) return text + "the driver ran short. " + refusal;
  const std::size_t taken = now.live_bytes + held_apart().private_bytes;
  const std::size_t on_device = driver_.memory().free_bytes();
  // Under a limit that would have let the request pass, the device may still have run out first.
  const bool limit_binds = allowed < total && now.held_bytes + nbytes + kGranule > allowed &&
                           (taken + nbytes > allowed || now.held_bytes + on_device >= allowed);
  if (limit_binds) {
    text += format_size(allowed - std::min(allowed, taken)) + " is free under the " +
            format_size(allowed) + " limit. ";
  } else {
    text += "the device has " + format_size(on_device) + " of " + format_size(total) + " free. ";
  }
  return text + "The heap holds " + format_size(now.held_bytes) + ", of which " +
         format_size(now.live_bytes) + " is live in " + std::to_string(now.live_blocks) +
         " blocks. Free some of them, ask for less, or " +
         (limit_binds ? "raise the limit." : "stop other users of the device.");
}

}  // namespace gpuheap
