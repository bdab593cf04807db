#include "heap/library_contexts.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>

#include "base/error.hpp"

namespace gpuheap {
namespace {

std::atomic<bool> user_was_told{false};

// The file is the one that gpuheap/_base/runlog.py reads. It is gone if the run has ended.
[[gnu::cold]] void tell_user() {
  constexpr const char* kNote =
      "The program made a CUDA context of its own current. Under it the libraries use their own "
      "allocators.\n";
  const char* directory = std::getenv("GPUHEAP_RUN_DIRECTORY");
  const int notes = directory == nullptr
                        ? -1
                        : open((std::string(directory) + "/notes").c_str(),
                               O_WRONLY | O_APPEND | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
  if (notes < 0 || dprintf(notes, "%s", kNote) < 0) std::fprintf(stderr, "gpuheap: %s", kNote);
  if (notes >= 0) close(notes);
}

}  // namespace

bool serves_current_context(Driver& driver) noexcept {
  bool separate = false;
  // If the driver cannot answer, the allocation that follows raises its error.
  ignoring_errors([&] {
    separate = driver.current_context() == Context::Separate;
    if (separate && !user_was_told.exchange(true)) tell_user();
  });
  return !separate;
}

}  // namespace gpuheap
