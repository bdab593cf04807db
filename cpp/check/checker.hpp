#pragma once

#include <chrono>

#include "check/watcher.hpp"

namespace gpuheap::check {

// Gives a device's sweeper, the first time that a block of it is to be checked. It runs with no
// lock held, in any number of threads. Null leaves the device unchecked.
using SweeperSource = std::function<std::unique_ptr<Sweeper>(Driver& driver)>;

// A checked block's life, on one driver.
class Checker final : public AllocationHook {
 public:
  Checker(DriverKind kind, const Options& options, const SweeperSource& sweeper_of)
      : state_(kind, options), sweeper_of_(sweeper_of) {}

  Address allocate(Heap& heap, const Request& request) override;
  void passed_over(Span block) noexcept override;
  void used_on(Address address, Driver& device, const StreamRef& stream) noexcept override;
  void freed(Heap& heap, Span span, bool captured) noexcept override;
  void refused_free(Address address, const Heap* heap) noexcept override;
  void refused_access(Span span) noexcept override;
  void yield(Heap& heap) noexcept override;
  bool let_go(Heap& heap, bool may_wait) noexcept override;

  // Waits for the program's work, and tests every block. The `last` also ends the checking.
  void verify(bool last);
  [[nodiscard]] std::string evidence();
  // For a fault on the host driver. False if the address is in no guard.
  bool touched_guard(Address address, std::optional<bool> wrote);

  Watcher& watcher() { return watcher_; }

 private:
  using Seconds = std::chrono::duration<double>;
  struct Free {
    Address address;
    StackId stack;
    bool captured;
  };

  bool is_ready_for(Driver& driver, const Request& request);
  std::optional<Layout> borrow(Heap& heap, const Request& request);
  bool let_streams_catch_up(const std::function<bool()>& has_room);
  bool poison_new(const CheckedPtr& block);
  void hand_out(Checked& block, const StreamRef& stream);
  bool is_stalled();
  CheckedPtr take_in(const Free& free);  // Null for a block that is not checked.
  void note_last_work(Checked& block);
  bool test_every_block(const Heap* only, bool for_use, Seconds patience);
  bool sweep_and_wait(Seconds patience, const std::function<void(Batches&)>& gather);
  // Advances the quarantine until `done`, which runs in a step. False if it took too long.
  bool await(Quarantine::Keep keep, Seconds patience, const std::function<bool()>& done);

  State state_;
  Watcher watcher_{state_};
  const SweeperSource& sweeper_of_;
  std::set<const Driver*> unable_;
  // What was waited for in vain.
  Round stalled_round_ = 0;
  Round stalled_sweep_ = 0;
};

}  // namespace gpuheap::check
