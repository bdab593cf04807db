#pragma once

#include <ATen/core/CachingHostAllocator.h>

#include <cstring>
#include <map>

#include "open_pools.hpp"

namespace gpuheap::bridge {

// PyTorch's pinned memory, from the pinned heap. While a capture or a host pool is open on any
// stream, or a history is recorded, it comes from the native allocator, which has those features.
class PinnedBridge final : public at::HostAllocator {
 public:
  // The bridge is never destroyed, since tensors die after static destructors have run.
  static void install() {
    installed_ = new PinnedBridge(*at::getHostAllocator(at::kCUDA));
    at::setHostAllocator(at::kCUDA, installed_);
  }

  static void pool_opened(MempoolId_t pool) {
    if (installed_ != nullptr) installed_->pools_.open(pool);
  }

  static void pool_closed(MempoolId_t pool) {
    if (installed_ != nullptr) installed_->pools_.close(pool);
  }

  c10::DataPtr allocate(size_t nbytes) override {
    if (nbytes == 0 || belongs_to_native()) return native_.allocate(nbytes);
    // Memory can be pinned in any context. One that exists is preferred, since a rank's other
    // threads have device 0 as their current one, and must not make a context there.
    const std::optional<DeviceIndex> in_use = c10::cuda::getDeviceIndexWithPrimaryContext();
    void* ptr = nullptr;
    check(
        gpuheapAdapterAllocatePinned(nbytes, in_use ? *in_use : c10::cuda::current_device(), &ptr));
    if (ptr == nullptr) return native_.allocate(nbytes);  // It may raise PyTorch's own error.

    const std::lock_guard guard(mutex_);
    blocks_[static_cast<char*>(ptr)] = {nbytes, {}};
    ours_.active_requests.increase(1);
    ours_.active_bytes.increase(nbytes);
    count_held();
    return {ptr, ptr, [](void* block) { installed_->free(block); }, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t count) const override {
    std::memcpy(to, from, count);
  }

  bool record_event(void* ptr, void* context, c10::Stream stream) override {
    {
      const std::lock_guard guard(mutex_);
      if (Block* block = block_around(static_cast<char*>(ptr))) {
        if (std::ranges::count(block->streams, stream) == 0) block->streams.push_back(stream);
        return true;
      }
    }
    return native_.record_event(ptr, context, stream);
  }

  void empty_cache() override {
    native_.empty_cache();
    check(gpuheapAdapterTrimPinned());
  }

  at::HostStats get_stats() override {
    at::HostStats joint = native_.get_stats();
    const std::lock_guard guard(mutex_);
    count_held();
    for (const Counter counter : kCounters) {
      (joint.*counter).current += (ours_.*counter).current;
      (joint.*counter).peak += (ours_.*counter).peak;
      (joint.*counter).allocated += (ours_.*counter).allocated;
      (joint.*counter).freed += (ours_.*counter).freed;
    }
    return joint;
  }

  void reset_accumulated_stats() override {
    native_.reset_accumulated_stats();
    const std::lock_guard guard(mutex_);
    for (const Counter counter : kCounters) (ours_.*counter).reset_accumulated();
  }

  void reset_peak_stats() override {
    native_.reset_peak_stats();
    const std::lock_guard guard(mutex_);
    for (const Counter counter : kCounters) (ours_.*counter).reset_peak();
  }

#ifdef GPUHEAP_HAS_begin_allocate_to_pool
  void begin_allocate_to_pool(MempoolId_t pool, std::function<bool(c10::Stream)> filter) override {
    native_.begin_allocate_to_pool(pool, std::move(filter));
    pools_.open(pool);
  }

  void end_allocate_to_pool(MempoolId_t pool) override {
    native_.end_allocate_to_pool(pool);
    pools_.close(pool);
  }

  void release_pool(MempoolId_t pool) override { native_.release_pool(pool); }
#endif

#ifdef GPUHEAP_HAS_create_pool
  void begin_allocate_current_thread_to_pool(MempoolId_t pool) override {
    native_.begin_allocate_current_thread_to_pool(pool);
    pools_.open(pool);
  }

  void end_allocate_current_thread_to_pool(MempoolId_t pool) override {
    native_.end_allocate_current_thread_to_pool(pool);
    pools_.close(pool);
  }

  void create_pool(MempoolId_t pool) override { native_.create_pool(pool); }
  int get_pool_use_count(MempoolId_t pool) override { return native_.get_pool_use_count(pool); }
  bool retain_pool(MempoolId_t pool) override { return native_.retain_pool(pool); }
  bool is_host_mem_pool(MempoolId_t pool) override { return native_.is_host_mem_pool(pool); }
#endif

#ifdef GPUHEAP_HAS_record_history
  void record_history(bool enabled, caching::CreateContextFn gather, size_t most_entries,
                      caching::RecordContext when, bool clear) override {
    native_.record_history(enabled, gather, most_entries, when, clear);
  }

  [[nodiscard]] bool is_history_enabled() const override { return native_.is_history_enabled(); }
  decltype(std::declval<HostAllocator>().get_segments()) get_segments() override {
    return native_.get_segments();
  }
  std::vector<caching::TraceEntry> get_traces() override { return native_.get_traces(); }
  void record_external_register(void* ptr, size_t nbytes) override {
    native_.record_external_register(ptr, nbytes);
  }
  void record_external_unregister(void* ptr) override { native_.record_external_unregister(ptr); }
#endif

 private:
  struct Block {
    size_t nbytes;
    std::vector<c10::Stream> streams;
  };

  using Counter = c10::CachingAllocator::Stat at::HostStats::*;
  static constexpr std::array<Counter, 3> kCounters{&at::HostStats::active_requests,
                                                    &at::HostStats::active_bytes,
                                                    &at::HostStats::allocated_bytes};

  explicit PinnedBridge(HostAllocator& native) : native_(native) {}

  [[nodiscard]] bool belongs_to_native() const {
#ifdef GPUHEAP_HAS_record_history
    if (is_history_enabled()) return true;
#endif
    return pools_.any();
  }

  // As in PyTorch, the block is reused only after all the work that its streams have at the free.
  void free(void* ptr) {
    std::unique_lock lock(mutex_);
    const Block block = std::move(blocks_.extract(static_cast<char*>(ptr)).mapped());
    ours_.active_requests.decrease(1);
    ours_.active_bytes.decrease(block.nbytes);
    lock.unlock();
    for (const c10::Stream stream : block.streams) {
      // If no fence can be made, the block is leaked: reuse is unsafe, and a deleter cannot throw.
      if (gpuheapAdapterKeepPinned(ptr, describe(c10::cuda::CUDAStream(stream))) != 0) return;
    }
    gpuheapAdapterFreePinned(ptr);
  }

  Block* block_around(char* ptr) {
    const auto after = blocks_.upper_bound(ptr);
    if (after == blocks_.begin()) return nullptr;
    auto& [begin, block] = *std::prev(after);
    return ptr < begin + block.nbytes ? &block : nullptr;
  }

  void count_held() {
    const size_t now = gpuheapAdapterPinnedHeld();
    const auto before = static_cast<size_t>(ours_.allocated_bytes.current);
    if (now > before) ours_.allocated_bytes.increase(now - before);
    if (now < before) ours_.allocated_bytes.decrease(before - now);
  }

  static inline PinnedBridge* installed_ = nullptr;

  HostAllocator& native_;
  OpenPools pools_;
  std::mutex mutex_;
  std::map<char*, Block> blocks_;
  at::HostStats ours_;
};

}  // namespace gpuheap::bridge
