#include "driver/fence_recorder.hpp"

#include <thread>

#include "base/calling_thread.hpp"
#include "driver/known_captures.hpp"

namespace gpuheap {
namespace {

constexpr std::chrono::milliseconds kPatience{10};
constexpr std::chrono::seconds kIdleLifetime{1};

}  // namespace

struct FenceRecorder::Job {
  std::function<std::unique_ptr<Fence>()> record;
  std::unique_ptr<Fence> fence;
  std::exception_ptr failure;
  std::atomic<bool> done{false};
};

class FenceRecorder::LateFence final : public Fence {
 public:
  explicit LateFence(std::shared_ptr<Job> job) : job_(std::move(job)) {}

  bool passed() override { return job_->done && job_->fence != nullptr && job_->fence->passed(); }
  bool lost() override { return job_->done && job_->fence == nullptr; }

 private:
  std::shared_ptr<Job> job_;
};

std::unique_ptr<Fence> FenceRecorder::fence(StreamHandle stream) {
  return submit(
      [this, stream, lease = lease_streams()] { return driver_.streams().fence(stream); });
}

std::unique_ptr<Fence> FenceRecorder::fence_device() {
  if (driver_.captures().any_open()) return nullptr;
  return submit([this] { return driver_.captures().fence_device(); });
}

std::unique_ptr<Fence> FenceRecorder::submit(std::function<std::unique_ptr<Fence>()> record) {
  if (!driver_.info().queues_fill) return record();
  LateWaiting::begin();
  const auto job = std::make_shared<Job>();
  job->record = std::move(record);
  std::unique_lock lock(mutex_);
  if (!serving_) std::thread([this] { serve(); }).detach();
  serving_ = true;
  std::erase_if(jobs_, [](const auto& earlier) { return earlier.expired(); });
  jobs_.push_back(job);
  const auto deadline = std::chrono::steady_clock::now() + (held_up_ ? 0 : 1) * kPatience;
  lock.unlock();
  has_jobs_.notify_one();

  // Sleeping would double the time that a prompt answer takes.
  while (!job->done && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  lock.lock();
  if (!job->done) {
    held_up_ = true;
    return std::make_unique<LateFence>(job);
  }
  if (job->failure) std::rethrow_exception(job->failure);
  return std::move(job->fence);
}

void FenceRecorder::serve() {
  std::unique_lock lock(mutex_);
  while (has_jobs_.wait_for(lock, kIdleLifetime, [&] { return !jobs_.empty(); })) {
    const std::shared_ptr<Job> job = jobs_.front().lock();
    jobs_.pop_front();
    if (job != nullptr) {
      lock.unlock();
      try {
        job->fence = std::exchange(job->record, nullptr)();
      } catch (const std::exception&) {
        job->failure = std::current_exception();
      }
      lock.lock();
      job->done = true;
    }
    held_up_ = held_up_ && !jobs_.empty();
  }
  serving_ = false;
}

}  // namespace gpuheap
