#pragma once

#include <mutex>

#include "base/error.hpp"
#include "base/threads.hpp"
#include "check/copy_advisor.hpp"
#include "check/faults.hpp"
#include "check/host_races.hpp"
#include "check/jam_aware_mutex.hpp"
#include "check/live_races.hpp"
#include "check/lost_blocks.hpp"
#include "check/quarantine.hpp"
#include "check/races.hpp"

namespace gpuheap::check {

struct Options {
  GuardMode guard_mode = GuardMode::RedZones;
  bool precise = false;
};

// All that the checker knows of one driver's devices, under one lock. That lock is taken after the
// GIL and before a heap's lock. Nothing waits under it, except for room in a stream's queue.
class State {
 public:
  State(DriverKind driver_kind, const Options& chosen) : kind(driver_kind), options(chosen) {}

  // Runs the task under the lock, and returns whether it ran to its end. The checker must not fail
  // the program's call, so after an error of its own it stops for good and runs no more tasks.
  // It does the same after a jam, since it has then missed calls.
  bool run(auto task) noexcept {
    const Lock lock(*this, Lock::IfJammed::DoWithout);
    if (!lock.is_held() || stopped_) return false;
    try {
      if (has_later_tasks_.load(std::memory_order_acquire)) run_later_tasks();
      task();
      return true;
    } catch (const std::exception& error) {
      stop(error.what());
      return false;
    }
  }
  // Like `run`, for a question. The answer of a checker that has stopped is false, zero or null.
  auto ask(auto question) noexcept {
    decltype(question()) answer{};
    run([&] { answer = question(); });
    return answer;
  }
  // A host function must not take the lock, whose holder may be waiting for room in its stream. So
  // its task runs at the start of the next `run`. False if the checker has stopped.
  bool run_later(std::function<void()> task) {
    if (stopped_) return false;
    const std::lock_guard guard(later_lock_);
    later_tasks_.push_back(std::move(task));
    return has_later_tasks_ = true;
  }

  [[nodiscard]] bool has_jammed() const { return mutex_.has_jammed(); }

  // These need the lock.
  [[nodiscard]] bool hears_of_all_work() const {
    return kind == DriverKind::Host || rounds.watching();
  }
  void read_samples() {
    if (!sampler.collect()) return;
    live_races.decide();
    races.decide(/*finally=*/false);
  }
  void conclude_races() {
    sampler.collect();
    live_races.conclude();
    races.decide(/*finally=*/true);
  }
  // After the wait, a host function that has run would excuse any change.
  void compare_before_a_wait() {
    if (signals.any_pending()) host_races.compare_all();
  }
  void blame_call(StackId stack, const char* what, const CheckedPtr& block, Span bytes) {
    evidence.add({what, block.get(), bytes, call_sites.id_of({.stack = stack})});
  }
  void stop(const std::string& cause) noexcept {
    stopped_ = true;
    ignoring_errors([&] {
      coverage.stopped_by = cause;
      sweeps.read_logs();
      conclude_races();
      if (cause.find("CUDA_ERROR_ILLEGAL_ADDRESS") != std::string::npos) {
        faults.blame_bad_address();
      } else if (cause.starts_with("An earlier kernel faulted")) {
        faults.blame_halt();
      }
      evidence.save(coverage);
    });
  }
  void finish() { coverage.finished = stopped_ = true; }

  // The lock's holder may be waiting for a host function that needs the GIL. But the caller may
  // hold a library's lock, which the GIL's next holder could wait for. So the GIL is dropped only
  // if the program uses host functions, or the lock stays taken for a second.
  class Lock {
   public:
    enum class IfJammed : std::uint8_t { Wait, DoWithout };

    explicit Lock(State& state, IfJammed if_jammed = IfJammed::Wait)
        : lock_(state.mutex_, std::defer_lock) {
      take(state, if_jammed);
      if (is_held() && state.has_jammed()) state.stop_after_jam();
    }
    [[nodiscard]] bool is_held() const { return lock_.owns_lock(); }

   private:
    void take(State& state, IfJammed if_jammed) {
      if (!state.streams_call_host) {
        if (lock_.try_lock()) return;
        if (if_jammed == IfJammed::DoWithout && state.has_jammed()) return;
        const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
        for (Backoff backoff; std::chrono::steady_clock::now() < deadline; backoff.pause()) {
          if (lock_.try_lock()) return;
        }
      }
      without_gil_.emplace();
      if (if_jammed == IfJammed::Wait) return lock_.lock();
      if (state.mutex_.lock_unless_jammed()) lock_ = {state.mutex_, std::adopt_lock};
    }

    NoCancelling runs_to_its_end_;
    std::optional<Waiting> without_gil_;
    std::unique_lock<JamAwareMutex> lock_;
    Unwatched own_calls_;
  };

  const DriverKind kind;
  const Options options;
  std::atomic<bool> streams_call_host{false};
  Coverage coverage;
  Blocks blocks;
  CallSites call_sites;
  LibraryStreams library_streams;
  Order order;
  Evidence evidence{kind, call_sites};
  Spares spares{blocks, options.guard_mode};
  Sweeps sweeps{blocks, spares, call_sites, evidence};
  StreamRounds rounds{order};
  Quarantine quarantine{kind, blocks, spares, order, rounds, sweeps};
  Progress progress{order, rounds, sweeps, coverage};
  Sampler sampler{progress, sweeps};
  HostSignals signals{order, progress};
  Races races{order, signals, sampler, evidence};
  LiveRaces live_races{signals, progress, sampler, evidence, options.precise};
  HostRaces host_races{order, signals, call_sites, evidence, coverage};
  Faults faults{order, progress, evidence};
  CopyAdvisor copies{evidence};
  LostBlocks lost_blocks{blocks, evidence};

 private:
  void stop_after_jam() noexcept {
    if (!stopped_) {
      stop(
          "The checker's own work stood at a stream that did not move, and held up another "
          "thread.");
    }
    ignoring_errors([&] { run_later_tasks(); });
  }

  void run_later_tasks() {
    std::unique_lock lock(later_lock_);
    const std::vector<std::function<void()>> tasks = std::exchange(later_tasks_, {});
    has_later_tasks_ = false;
    lock.unlock();
    for (const auto& task : tasks) task();
  }

  JamAwareMutex mutex_;
  std::atomic<bool> stopped_{false};
  SpinLock later_lock_;
  std::vector<std::function<void()>> later_tasks_;
  std::atomic<bool> has_later_tasks_{false};
};

// The observer hears of the program's work, events, waits and graphs, and keeps `state` up to date.
std::unique_ptr<WorkObserver> make_observer(State& state);

}  // namespace gpuheap::check
