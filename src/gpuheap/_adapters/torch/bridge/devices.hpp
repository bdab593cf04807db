#pragma once

#include <array>
#include <span>

#include "device.hpp"

namespace gpuheap::bridge {

// Every device of the process, and the work that concerns them all. A device is never destroyed.
class Devices {
 public:
  Devices(caching::CUDAAllocator& native, bool observing)
      : native_(native), observing_(observing) {}

  void grow_to(int count) {
    const bool first_time = count_ == 0;
    for (int index = count_; index < count; count_ = ++index) {
      devices_.at(index) = new Device(static_cast<DeviceIndex>(index), native_, observing_);
      check(gpuheapAdapterOnPressure(devices_[index]->heap.get(), this,
                                     [](void* self) { static_cast<Devices*>(self)->reclaim(); }));
    }
    if (!first_time) return;
    native_.attachAllocatorTraceTracker(
        [this](const auto& entry) { NativeCall::record(entry, at(entry.device_).heap); });
  }

  [[nodiscard]] std::span<Device* const> all() const {
    return {devices_.data(), static_cast<size_t>(count_)};
  }

  Device& at(int index) {
    TORCH_CHECK(index >= 0 && index < count_, "Invalid device argument ", index,
                ": did you call init?");
    return *devices_[index];
  }

  // Returns null for a block of the native allocator.
  [[nodiscard]] Device* owner_of(const void* ptr) const {
    for (Device* each : all()) {
      if (each->heap.segment_of(ptr).size > 0) return each;
    }
    return nullptr;
  }

  // A deleter is told only the address, so each heap is asked. A thread tends to stay with one
  // device, so the search starts at the heap that took the thread's last block.
  void free(void* ptr, c10::DeleterFnPtr native_deleter) {
    if (ptr == nullptr) return;
    thread_local size_t likeliest = 0;
    const auto devices = all();
    for (size_t tried = 0; tried < devices.size(); ++tried) {
      if (devices[likeliest]->free(ptr)) return;
      likeliest = (likeliest + 1) % devices.size();
    }
    const NativeCall call;
    native_deleter(ptr);
    for (Device* each : devices) {
      if (each->native_in_use()) each->count_native();
    }
  }

  // PyTorch enables peer access only once, and may have done so before gpuheap was installed.
  void assume_peer_access() {
    const auto count = static_cast<DeviceIndex>(count_);
    for (DeviceIndex owner = 0; owner < count; ++owner) {
      for (DeviceIndex reader = 0; reader < count; ++reader) {
        const bool both_in_use =
            c10::cuda::hasPrimaryContext(owner) && c10::cuda::hasPrimaryContext(reader);
        if (reader == owner || !both_in_use) continue;
        int possible = 0;
        C10_CUDA_CHECK(cudaDeviceCanAccessPeer(&possible, reader, owner));
        if (possible != 0) check(gpuheapAdapterAllowPeer(at(owner).heap.get(), reader));
      }
    }
  }

 private:
  // A heap calls this before it fails. The native allocator empties the caches of all devices at
  // once, which would invalidate a capture on any of them.
  void reclaim() {
    collect_sent_tensors();
    if (std::ranges::none_of(all(), &Device::native_in_use)) return;
    if (std::ranges::any_of(all(), &Device::may_be_capturing)) return;
    native_.emptyCache(kNoPool);
    for (Device* each : all()) each->count_native();
  }

  caching::CUDAAllocator& native_;
  bool observing_;
  std::array<Device*, std::numeric_limits<DeviceIndex>::max()> devices_{};
  std::atomic<int> count_{0};
};

}  // namespace gpuheap::bridge
