#pragma once

#include <atomic>

#include "driver/driver.hpp"
#include "driver/host_memory.hpp"
#include "driver/host_streams.hpp"

namespace gpuheap {

int host_device_count();

// A device made of process memory and threads: the default where there is no GPU.
class HostDriver final : public Driver {
 public:
  explicit HostDriver(int device, bool virtual_memory = true);

  // Runs `event` once, before the `n`th call from now, which fails if it throws. Asking a fence is
  // a call too. 0 disarms. All three return how many calls were still to go.
  long before_call(long n, std::function<void()> event);
  long fail_call(long n);
  // As after a kernel's fault: that call and all later ones fail, and queued work never runs.
  long lose_context_at_call(long n);

  // What has been taken and not given back. Asking is no call.
  struct Inventory {
    HostMemory::Inventory memory;
    std::size_t streams = 0;

    bool operator==(const Inventory&) const = default;
  };
  Inventory inventory() { return {memory_->inventory(), streams_->count()}; }

  // The parent's threads are gone, and its memory file is still the parent's. Both are abandoned.
  void restart_after_fork() override;

  // For playing the trace of a larger device. A heap keeps the size that it was made with, and no
  // other thread may be using the device.
  void resize(std::size_t total_bytes);

  HostStreams& streams() { return *streams_; }

  [[nodiscard]] std::string_view name() const override { return "host"; }
  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  std::size_t free_bytes() override { return memory().free_bytes(); }

  Address reserve(std::size_t size) override { return pages().reserve(size); }
  void unreserve(Span reservation) override { pages().unreserve(reservation); }
  std::optional<Page> create_page(std::size_t size) override { return pages().create_page(size); }
  void release_page(Page page) override { pages().release_page(page); }
  void map(Address at, std::span<const Page> list) override { pages().map(at, list); }
  void unmap(Span span) override { pages().unmap(span); }
  void allow_peer(int /*peer*/) override { count_call(); }  // All devices share one address space.
  ExportedPage export_page(Page page) override { return pages().export_page(page); }
  Page import_page(const ExportedPage& page) override { return pages().import_page(page); }
  std::optional<Address> allocate_segment(std::size_t size) override {
    return memory().allocate_segment(size);
  }
  void free_segment(Span segment) override { memory().free_segment(segment); }

  std::optional<Address> allocate_pinned(std::size_t size) override {
    return memory().allocate_pinned(size);
  }
  void free_pinned(Span pinned) override { memory().free_pinned(pinned); }
  KnownMemory identify(Address /*address*/) override { return {}; }  // It has no other users.
  void fill(const Rows& memory, std::uint8_t value, StreamHandle stream) override;
  void copy(const Rows& to, const Rows& from, StreamHandle stream) override;
  void copy_from_peer(const Rows& to, Driver& peer, const Rows& from, StreamHandle stream) override;
  void upload_pageable(const Rows& to, Address from, StreamHandle stream) override;

  StreamHandle create_stream() override { return queues().create(); }
  void destroy_stream(StreamHandle stream) override { queues().destroy(stream); }
  StreamId stream_id(StreamHandle stream) override { return queues().id(stream); }
  void call(StreamHandle stream, std::function<void()> function) override {
    queues().call(stream, std::move(function));
  }
  void synchronize(StreamHandle stream) override;
  bool idle(StreamHandle stream) override { return queues().idle(stream); }
  std::unique_ptr<Fence> fence(StreamHandle stream) override {
    return counted(queues().fence(stream));
  }
  std::unique_ptr<Fence> fence_device() override { return counted(queues().fence_all()); }
  std::shared_ptr<Fence> mark(StreamHandle stream) override {
    return counted(queues().mark(stream));
  }
  std::shared_ptr<Fence> borrow_event(std::uintptr_t handle) override;
  void wait_for(StreamHandle stream, const std::shared_ptr<Fence>& fence) override;
  CaptureId capture_id(StreamHandle stream) override { return queues().capture_id(stream); }
  std::unique_ptr<CaptureWatch> watch_capture(StreamHandle stream) override {
    return queues().watch_capture(stream);
  }

 private:
  class CountedFence;

  std::unique_ptr<Fence> counted(std::shared_ptr<Fence> fence);
  void require_context() const;

  // Every call of the interface goes through one of these.
  void count_call();
  HostMemory& memory();
  HostMemory& pages();
  HostStreams& queues();

  DeviceInfo info_;
  // Never deleted: detached workers and inherited mappings outlive any owner.
  HostMemory* memory_ = new HostMemory(info_.total_bytes);
  HostStreams* streams_ = new HostStreams;
  std::atomic<long> calls_until_event_{0};
  std::function<void()> event_;
};

}  // namespace gpuheap
