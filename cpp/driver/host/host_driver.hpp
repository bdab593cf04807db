#pragma once

#include "driver/driver.hpp"
#include "driver/host/copies.hpp"
#include "driver/host/memory.hpp"
#include "driver/host/streams.hpp"

namespace gpuheap {

int host_device_count();

// A device made of process memory and threads: the default where there is no GPU.
class HostDriver final : public Driver {
 public:
  explicit HostDriver(int device, bool virtual_memory = true);

  // Runs `event` once, before the `n`th call from now, which fails if it throws. Asking a fence is
  // a call too. 0 disarms. All three return how many calls were still to go.
  long before_call(long n, std::function<void()> event) {
    return context_.before_call(n, std::move(event));
  }
  long fail_call(long n);
  // As after a kernel's fault: that call and all later ones fail, and queued work never runs.
  long lose_context_at_call(long n);

  // What has been taken and not given back. Asking is no call.
  struct Inventory {
    HostMemory::Inventory memory;
    std::size_t streams = 0;

    bool operator==(const Inventory&) const = default;
  };
  Inventory inventory() { return {memory_.inventory(), queues().count()}; }

  // The parent's threads are gone, and its memory file is still the parent's. Both are abandoned.
  void restart_after_fork() override;

  // For playing the trace of a larger device. A heap keeps the size that it was made with, and no
  // other thread may be using the device.
  void resize(std::size_t total_bytes);

  // The streams as the program's own code uses them: nothing here counts as a call, or fails.
  HostQueues& queues() { return context_.queues(); }

  [[nodiscard]] std::string_view name() const override { return "host"; }
  [[nodiscard]] const DeviceInfo& info() const override { return info_; }

 private:
  DeviceInfo info_;
  HostContext context_;
  HostMemory memory_{context_, info_.total_bytes, info_.virtual_memory};
  HostStreams streams_{context_};
  HostCopies copies_{context_};
};

}  // namespace gpuheap
