#include "driver/host/queues.hpp"

#include <algorithm>
#include <atomic>
#include <span>
#include <thread>

#include "base/error.hpp"
#include "base/units.hpp"

namespace gpuheap {
namespace {

// Shared by all devices and continued by a forked child, so a stale handle never names a stream.
std::atomic<std::uint64_t> last_number{0x1000};

}  // namespace

class HostQueues::Positions final : public Fence {
 public:
  Positions(HostQueues& streams, std::span<const std::shared_ptr<Queue>> queues)
      : streams_(streams) {
    for (const auto& queue : queues) positions_.emplace_back(queue, queue->queued);
  }

  bool passed() override {
    const std::lock_guard guard(streams_.mutex_);
    return std::ranges::all_of(positions_, [](auto& at) { return at.first->done >= at.second; });
  }

  void wait() override {
    std::unique_lock lock(streams_.mutex_);
    for (const auto& [queue, position] : positions_) await(lock, queue, position);
  }

 private:
  HostQueues& streams_;
  std::vector<std::pair<std::shared_ptr<Queue>, std::uint64_t>> positions_;
};

class HostQueues::Watch final : public CaptureWatch {
 public:
  Watch(HostQueues& streams, const std::shared_ptr<Queue>& queue)
      : streams_(streams), queue_(queue), graph_(queue->capture), id_(queue->capture->id) {}

  bool capturing() override {
    const std::lock_guard guard(streams_.mutex_);
    return queue_->capture != nullptr && queue_->capture->id == id_;
  }

  bool graph_alive() override { return !graph_.expired(); }

 private:
  HostQueues& streams_;
  std::shared_ptr<Queue> queue_;
  std::weak_ptr<Graph> graph_;
  CaptureId id_;
};

StreamHandle HostQueues::create() {
  const std::lock_guard guard(mutex_);
  const StreamId id = ++last_number;
  streams_[id] = std::make_shared<Queue>();
  streams_[id]->id = id;
  return id;
}

void HostQueues::destroy(StreamHandle stream) {
  const std::lock_guard guard(mutex_);
  find(stream)->capture = nullptr;
  streams_.erase(stream);
}

StreamId HostQueues::id(StreamHandle stream) {
  const std::lock_guard guard(mutex_);
  return find_uncaptured(stream)->id;
}

void HostQueues::call(StreamHandle stream, Function function) {
  const std::lock_guard guard(mutex_);
  const std::shared_ptr<Queue> queue = find(stream);
  if (queue->capture != nullptr) throw Error("A host function cannot be queued during a capture.");
  enqueue(queue, std::move(function));
}

void HostQueues::run(StreamHandle stream, Function device_work) {
  const std::lock_guard guard(mutex_);
  const std::shared_ptr<Queue> queue = find(stream);
  if (queue->capture == nullptr) enqueue(queue, std::move(device_work));
}

void HostQueues::synchronize(StreamHandle stream) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Queue> queue = find_uncaptured(stream);
  await(lock, queue, queue->queued);
}

bool HostQueues::idle(StreamHandle stream) {
  const std::lock_guard guard(mutex_);
  const std::shared_ptr<Queue> queue = find(stream);
  return queue->capture == nullptr && queue->done == queue->queued;
}

std::unique_ptr<Fence> HostQueues::fence(StreamHandle stream) {
  const std::lock_guard guard(mutex_);
  const std::shared_ptr<Queue> queue = find(stream);
  if (queue->capture != nullptr) return nullptr;
  return std::make_unique<Positions>(*this, std::span(&queue, 1));
}

std::unique_ptr<Fence> HostQueues::fence_all() {
  const std::lock_guard guard(mutex_);
  for (const auto& [handle, queue] : streams_) {
    if (queue->capture != nullptr) queue->capture->invalidated = true;
  }
  return std::make_unique<Positions>(*this, busy_);
}

std::shared_ptr<Fence> HostQueues::mark(StreamHandle stream) {
  const std::lock_guard guard(mutex_);
  const std::shared_ptr<Queue> queue = find(stream);
  return std::make_shared<Positions>(*this, std::span(&queue, 1));
}

std::size_t HostQueues::count() {
  const std::lock_guard guard(mutex_);
  return streams_.size() - streams_.count(kDefaultStream);
}

void HostQueues::begin_capture(StreamHandle stream) {
  if (stream <= kLegacyStream) throw InvalidArgument("The default stream cannot be captured.");
  const std::lock_guard guard(mutex_);
  find_uncaptured(stream)->capture = std::make_shared<Graph>(Graph{.id = ++last_number});
}

std::shared_ptr<HostQueues::Graph> HostQueues::end_capture(StreamHandle stream) {
  const std::lock_guard guard(mutex_);
  std::shared_ptr<Graph> graph = std::move(find(stream)->capture);
  if (graph == nullptr) throw InvalidArgument("The stream is not capturing.");
  if (graph->invalidated) throw Error("The capture was invalidated by a wait while it was open.");
  return graph;
}

CaptureId HostQueues::capture_id(StreamHandle stream) {
  const std::lock_guard guard(mutex_);
  const Graph* capture = find(stream)->capture.get();
  return capture != nullptr ? capture->id : kNoCapture;
}

std::unique_ptr<CaptureWatch> HostQueues::watch_capture(StreamHandle stream) {
  const std::lock_guard guard(mutex_);
  const std::shared_ptr<Queue> queue = find(stream);
  if (queue->capture == nullptr) throw InvalidArgument("The stream is not capturing.");
  return std::make_unique<Watch>(*this, queue);
}

std::shared_ptr<HostQueues::Queue> HostQueues::find(StreamHandle stream) {
  if (stream > kPerThreadStream) {
    const auto found = streams_.find(stream);
    if (found != streams_.end()) return found->second;
    throw InvalidArgument("The handle " + format_address(stream) +
                          " names no stream of this device: it was destroyed, or never made.");
  }
  thread_local std::map<const HostQueues*, std::shared_ptr<Queue>> this_threads;
  std::shared_ptr<Queue>& queue =
      stream == kPerThreadStream ? this_threads[this] : streams_[kDefaultStream];
  if (queue == nullptr) {
    queue = std::make_shared<Queue>();
    queue->id = ++last_number;
  }
  return queue;
}

std::shared_ptr<HostQueues::Queue> HostQueues::find_uncaptured(StreamHandle stream) {
  std::shared_ptr<Queue> queue = find(stream);
  if (queue->capture == nullptr) return queue;
  queue->capture->invalidated = true;
  throw Error("The call is not permitted while the stream is capturing.");
}

// A worker lives only while its queue has work, so an idle stream costs no thread, and nothing
// needs joining at exit or is lost in a fork.
void HostQueues::enqueue(const std::shared_ptr<Queue>& queue, Function function) {
  if (queue->done == queue->queued) {
    std::thread([this, queue] { drain(queue); }).detach();
    busy_.push_back(queue);
  }
  queue->waiting.push_back(std::move(function));
  ++queue->queued;
}

// It shares the queue, or a forked child could destroy that, and wait for this thread to leave.
// NOLINTNEXTLINE(performance-unnecessary-value-param)
void HostQueues::await(std::unique_lock<std::mutex>& lock, std::shared_ptr<Queue> queue,
                       std::uint64_t position) {
  while (queue->done < position) {
    queue->first_awaited = std::min(queue->first_awaited, position);
    queue->progress.wait(lock);
  }
}

void HostQueues::drain(const std::shared_ptr<Queue>& queue) {
  std::unique_lock lock(mutex_);
  while (!queue->waiting.empty()) {
    Function function = std::move(queue->waiting.front());
    queue->waiting.pop_front();
    lock.unlock();
    if (!abandoned_) function();
    function = nullptr;
    lock.lock();
    if (++queue->done < queue->first_awaited) continue;
    queue->first_awaited = kNobodyWaits;
    queue->progress.notify_all();
  }
  std::erase(busy_, queue);
}

}  // namespace gpuheap
