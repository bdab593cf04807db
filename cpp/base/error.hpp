#pragma once

#include <stdexcept>
#include <utility>

namespace gpuheap {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct OutOfMemory : Error {
  using Error::Error;
};

struct InvalidArgument : Error {
  using Error::Error;
};

// Runs `step` where there is nobody to raise to: in a destructor, or while undoing the work of a
// call that has already failed with the error that matters.
template <class Step>
void ignoring_errors(Step&& step) noexcept {
  try {
    std::forward<Step>(step)();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

// Undoes the first half of an operation unless the second half is reached.
template <class Undo>
class Rollback {
 public:
  explicit Rollback(Undo undo) : undo_(std::move(undo)) {}
  Rollback(const Rollback&) = delete;
  Rollback& operator=(const Rollback&) = delete;
  ~Rollback() {
    if (armed_) ignoring_errors(undo_);
  }

  void dismiss() { armed_ = false; }

 private:
  Undo undo_;
  bool armed_ = true;
};

}  // namespace gpuheap
