#pragma once

#include <mutex>

#include "check/copies.hpp"
#include "check/faults.hpp"
#include "check/quarantine.hpp"
#include "check/races.hpp"

namespace gpuheap::check {

struct Options {
  GuardMode guard_mode = GuardMode::RedZones;
  bool precise = false;
};

// All that the checker knows of one driver's devices, under one lock. That comes after the GIL and
// before a heap's. Nothing waits under it, except for room in a stream's queue.
class State {
 public:
  State(DriverKind driver_kind, const Options& chosen) : kind(driver_kind), options(chosen) {}

  // The checker must not fail the program's call. After an error of its own it stops for good, and
  // runs no more steps. Returns whether this one ran to its end.
  template <class Step>
  bool run(Step step) noexcept {
    const Turn turn(*this);
    if (stopped_) return false;
    try {
      if (has_later_steps_.load(std::memory_order_acquire)) run_later_steps();
      step();
      return true;
    } catch (const std::exception& error) {
      stop(error.what());
      return false;
    }
  }
  // For a function that a stream runs: the lock's holder may be waiting for room in that very
  // stream. The step runs before the next one. False if there will be none.
  bool run_later(std::function<void()> step);
  void stop(const std::string& cause) noexcept;  // In a step.
  void finish() { coverage.finished = stopped_ = true; }

  class Turn {
   public:
    explicit Turn(State& state);

   private:
    std::optional<Waiting> without_gil_;
    std::unique_lock<std::mutex> lock_;
    Unwatched own_calls_;
  };

  const DriverKind kind;
  const Options options;
  std::atomic<bool> streams_call_host{false};
  Coverage coverage;
  Blocks blocks;
  Deeds deeds;
  Order order;
  Evidence evidence{kind, deeds};
  Spares spares{blocks, options.guard_mode};
  Sweeps sweeps{blocks, spares, evidence};
  StreamRounds rounds{order};
  Quarantine quarantine{kind, blocks, spares, order, rounds, sweeps};
  Races races{order, evidence};
  Faults faults{sweeps, evidence};
  Copies copies{evidence};

 private:
  void run_later_steps();

  std::mutex mutex_;
  std::atomic<bool> stopped_{false};
  SpinLock later_lock_;
  std::vector<std::function<void()>> later_steps_;
  std::atomic<bool> has_later_steps_{false};
};

}  // namespace gpuheap::check
