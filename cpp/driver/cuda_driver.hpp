#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "driver/cuda_api.hpp"
#include "driver/driver.hpp"

namespace gpuheap {

// One GPU, through its primary context: the one that the CUDA runtime and the libraries use.
class CudaDriver final : public Driver {
 public:
  explicit CudaDriver(int device);

  [[nodiscard]] std::string_view name() const override { return "cuda"; }
  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  std::size_t free_bytes() override;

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

  StreamHandle create_stream() override;
  void destroy_stream(StreamHandle stream) override;
  StreamId stream_id(StreamHandle stream) override;
  void call(StreamHandle stream, std::function<void()> function) override;
  void synchronize(StreamHandle stream) override;
  bool idle(StreamHandle stream) override;
  std::unique_ptr<Fence> fence(StreamHandle stream) override;
  std::unique_ptr<Fence> fence_device() override;
  CaptureId capture_id(StreamHandle stream) override;
  std::unique_ptr<CaptureWatch> watch_capture(StreamHandle capturing_stream) override;

 private:
  CUcontext context();  // Made on first use: it costs hundreds of MiB.
  template <class Call>
  auto on_stream(StreamHandle stream, Call call);

  const CudaApi& api_ = cuda();
  CUdevice handle_ = 0;
  DeviceInfo info_;
  CUmemAllocationProp page_kind_{};
  std::once_flag retained_;
  CUcontext context_ = nullptr;

  std::mutex mappings_mutex_;
  std::map<Address, std::size_t> mappings_;  // Kept for peers that are allowed later.
  std::vector<CUmemAccessDesc> access_;
};

}  // namespace gpuheap
