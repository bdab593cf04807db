#include "runtime/library_contexts.hpp"

#include <cstdio>

#include "base/error.hpp"
#include "base/run_folder.hpp"

namespace gpuheap {
namespace {

std::atomic<bool> user_was_told{false};

[[gnu::cold]] void tell_user() {
  constexpr const char* kNote =
      "The program made a CUDA context of its own current. Under it the libraries use their own "
      "allocators.";
  if (!run_folder::add_note(kNote)) std::fprintf(stderr, "gpuheap: %s\n", kNote);
}

}  // namespace

bool serves_current_context(Driver& driver) noexcept {
  bool separate = false;
  // If the driver cannot answer, the allocation that follows raises its error.
  ignoring_errors([&] {
    separate = driver.streams().current_context() == Context::Separate;
    if (separate && !user_was_told.exchange(true)) tell_user();
  });
  return !separate;
}

}  // namespace gpuheap
