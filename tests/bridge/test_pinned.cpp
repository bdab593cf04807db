#include <cstring>

#include "support.hpp"

namespace {

at::HostAllocator& pinned() { return *at::getHostAllocator(at::kCUDA); }

bool pins_natively() {
  const int before = native_host.allocations;
  pinned().allocate(MiB).clear();
  return native_host.allocations > before;
}

}  // namespace

HEAP_TEST("pinned memory is counted, and empty_cache gives it back") {
  DataPtr block = pinned().allocate(40 * MiB);
  CHECK(block.device() == c10::Device(c10::kCPU));
  CHECK(pinned().get_stats().active_bytes.current == 40 * MiB);
  block.clear();
  CHECK(pinned().get_stats().active_requests.current == 0);
  CHECK(pinned().get_stats().allocated_bytes.current >= 40 * MiB);
  pinned().empty_cache();
  CHECK(pinned().get_stats().allocated_bytes.current == 0);
}

HEAP_TEST("a freed pinned block is not reused until its upload is done") {
  const CUDAStream stream = getCurrentCUDAStream();
  const DataPtr target = allocate(MiB);
  DataPtr source = pinned().allocate(MiB);
  pinned().allocate(MiB).clear();  // Growing may wait for the device, so it precedes the latch.
  std::memset(source.get(), 1, MiB);
  {
    const Latch latch(stream);
    copy(target.get(), source.get(), MiB);
    // A view of a tensor points into the middle of its block.
    CHECK(pinned().record_event(static_cast<char*>(source.get()) + 100, nullptr, stream));
    source.clear();
    std::memset(pinned().allocate(MiB).get(), 2, MiB);
  }
  CHECK(holds(target.get(), MiB, 1));
  int pageable = 0;
  CHECK_FALSE(pinned().record_event(&pageable, nullptr, stream));
}

HEAP_TEST("pinned memory stays with PyTorch during a capture") {
  CHECK_FALSE(pins_natively());
  Graph graph;
  CHECK(pins_natively());
  graph.end_capture();
  CHECK_FALSE(pins_natively());
}

#ifdef GPUHEAP_HAS_create_pool
HEAP_TEST("pinned memory stays with PyTorch in a host pool") {
  pinned().begin_allocate_current_thread_to_pool({0, 1});
  CHECK(pins_natively());
  pinned().end_allocate_current_thread_to_pool({0, 1});
  CHECK_FALSE(pins_natively());
}
#endif
