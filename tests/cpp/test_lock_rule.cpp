// Nothing waits and no foreign code runs under a heap's lock.

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "heap/locked_heap.hpp"
#include "support.hpp"

namespace gpuheap::testing {
namespace {

TEST_CASE("a wait under a heap's lock aborts a build with assertions") {
  const auto heap = runtime().create_heap(new_device(), {});
  const pid_t child = fork();
  if (child == 0) {
    std::signal(SIGABRT, SIG_DFL);
    close(STDERR_FILENO);
    const LockedHeap locked(*heap);
    Backoff().pause();
    _exit(0);
  }
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  CHECK((WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT));
}

TEST_CASE("an observer of held memory may call the heap, and hears of memory before its block") {
  const auto heap = runtime().create_heap(new_device(), {.stitch = either_stitch_mode()});
  heap->allocate({2 * MiB});
  std::size_t heard_of = 0;
  observe_held(*heap, [&](Segment memory, bool taken) {
    heard_of += taken ? memory.span.size() : -memory.span.size();
    CHECK(heap->stats().allocations > 0);
  });
  CHECK(heard_of == 2 * MiB);
  const Address address = heap->allocate({8 * MiB});
  CHECK(heard_of == 10 * MiB);
  heap->free(address);
  trim(*heap);
  CHECK(heard_of == 2 * MiB);
}

}  // namespace
}  // namespace gpuheap::testing
