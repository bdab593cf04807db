#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "base/spin_lock.hpp"
#include "driver/cuda_api.hpp"
#include "driver/driver.hpp"

namespace gpuheap {

inline CUstream native(StreamHandle stream) { return reinterpret_cast<CUstream>(stream); }

// Events are recycled, since making one costs more than recording it, and a copy may need one.
class EventPool {
 public:
  CUevent take(CUcontext primary);
  void give_back(CUevent event);

 private:
  SpinLock lock_;
  std::vector<CUevent> spare_;
};

// One GPU, through its primary context: the one that the CUDA runtime and the libraries use. Only
// work on a special stream handle goes to whichever context of the device is current.
class CudaDriver final : public Driver {
 public:
  explicit CudaDriver(int device);

  [[nodiscard]] std::string_view name() const override { return "cuda"; }
  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  std::size_t free_bytes() override;
  Context current_context() override;
  std::unique_ptr<Fence> fence_separate_context() override;

  Address reserve(std::size_t size) override;
  void unreserve(Span reservation) override;
  std::optional<Page> create_page(std::size_t size) override;
  void release_page(Page page) override;
  void map(Address at, std::span<const Page> pages) override;
  void unmap(Span pages) override;
  void allow_peer(int peer) override;
  ExportedPage export_page(Page page) override;
  Page import_page(const ExportedPage& page) override;
  std::optional<Address> allocate_segment(std::size_t size) override;
  void free_segment(Span segment) override;

  std::optional<Address> allocate_pinned(std::size_t size) override;
  void free_pinned(Span memory) override;
  KnownMemory identify(Address address) override;
  void fill(const Rows& memory, std::uint8_t value, StreamHandle stream) override;
  void copy(const Rows& to, const Rows& from, StreamHandle stream) override;
  void copy_from_peer(const Rows& to, Driver& peer, const Rows& from, StreamHandle stream) override;
  void upload_pageable(const Rows& to, Address from, StreamHandle stream) override;

  StreamHandle create_stream() override;
  void destroy_stream(StreamHandle stream) override;
  StreamId stream_id(StreamHandle stream) override;
  void call(StreamHandle stream, std::function<void()> function) override;
  void synchronize(StreamHandle stream) override;
  bool idle(StreamHandle stream) override;
  std::unique_ptr<Fence> fence(StreamHandle stream) override;
  std::unique_ptr<Fence> fence_device() override;
  std::shared_ptr<Fence> mark(StreamHandle stream) override;
  std::shared_ptr<Fence> borrow_event(std::uintptr_t handle) override;
  void wait_for(StreamHandle stream, const std::shared_ptr<Fence>& fence) override;
  CaptureId capture_id(StreamHandle stream) override;
  std::unique_ptr<CaptureWatch> watch_capture(StreamHandle capturing_stream) override;

 private:
  CUcontext context();  // The primary one. It is made on first use, and costs hundreds of MiB.
  CUcontext context_of(StreamHandle stream);
  [[gnu::noinline]] Context classify(CUcontext current);
  std::unique_ptr<Fence> record(StreamHandle stream);
  template <class Call>
  auto on_stream(StreamHandle stream, Call call);

  const CudaApi& api_ = cuda();
  CUdevice handle_ = 0;
  DeviceInfo info_;
  CUmemAllocationProp page_kind_{};
  std::once_flag retained_;
  std::atomic<CUcontext> context_{nullptr};
  EventPool events_;

  std::mutex mappings_mutex_;
  std::map<Address, std::size_t> mappings_;  // Kept for peers that are allowed later.
  std::vector<CUmemAccessDesc> access_;
};

}  // namespace gpuheap
