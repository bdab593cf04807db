// These need a second device, which the simulated driver has. So they run only with --no-skip.

#include "support.hpp"

namespace {

DataPtr allocate_on(c10::DeviceIndex device, size_t nbytes) {
  const c10::cuda::CUDAGuard guard(device);
  return allocate(nbytes);
}

size_t allocated_on(c10::DeviceIndex device) {
  return allocator().getDeviceStats(device).allocated_bytes[0].current;
}

bool may_use(int device, const DataPtr& block) {
  const auto ask = reinterpret_cast<int (*)(int, void*)>(dlsym(RTLD_DEFAULT, "simulatedMayUse"));
  return ask(device, block.get()) != 0;
}

}  // namespace

TEST("each device counts its own tensors, whichever is current at the free" * doctest::skip()) {
  DataPtr first = allocate_on(0, 20 * MiB);
  DataPtr second = allocate_on(1, 40 * MiB);
  CHECK(second.device() == c10::Device(c10::kCUDA, 1));
  CHECK(native->getDeviceStats(1).allocation[0].current == (on_heap ? 0 : 1));
  CHECK(allocated_on(1) == 40 * MiB);
  second.clear();
  CHECK(allocated_on(0) == 20 * MiB);
  CHECK(allocated_on(1) == 0);
  const c10::cuda::CUDAGuard guard(1);
  first.clear();
  CHECK(allocated_on(0) == 0);
}

HEAP_TEST("peer access opens a device's earlier and later tensors" * doctest::skip()) {
  const DataPtr earlier = allocate_on(1, 40 * MiB);
  CHECK_FALSE(may_use(0, earlier));
  allocator().enablePeerAccess(0, 1);
  const DataPtr later = allocate_on(1, 400 * MiB);
  // The simulated driver tracks access to mapped pages alone, and plain segments have none.
  CHECK(may_use(0, earlier) == stitching);
  CHECK(may_use(0, later) == stitching);
}
