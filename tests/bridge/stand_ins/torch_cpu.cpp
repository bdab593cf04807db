// The two functions that the bridge needs of libtorch_cpu.so, which has 450 MB.

#include <ATen/core/CachingHostAllocator.h>

namespace {
at::HostAllocator* host_allocator = nullptr;
}

void at::setHostAllocator(DeviceType, HostAllocator* allocator, uint8_t) {
  host_allocator = allocator;
}

at::HostAllocator* at::getHostAllocator(DeviceType) { return host_allocator; }
