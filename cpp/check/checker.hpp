#pragma once

#include "check/allocations.hpp"
#include "check/frees.hpp"
#include "check/observer.hpp"
#include "check/verifier.hpp"

namespace gpuheap::check {

// The checker of one driver. It passes a heap's calls on to its parts, and reports refused calls.
class Checker final : public AllocationHook {
 public:
  Checker(DriverKind kind, const Options& options, const SweeperSource& sweeper_of)
      : state_(kind, options), allocations_(state_, waits_, sweeper_of) {}

  Address allocate(Heap& heap, const Request& request) override {
    return allocations_.allocate(heap, request);
  }
  void passed_over(Heap& heap, Span block) noexcept override;
  void used_on(Address address, Driver& device, const StreamRef& stream) noexcept override;
  void freed(Heap& heap, Span span, bool captured) noexcept override {
    if (!frees_.take(span.begin, captured)) release_padded(heap, span.begin, Release::InOrder);
  }
  void refused_free(Address address, const Heap* heap) noexcept override;
  void refused_access(Span span) noexcept override;
  void yield(Heap& heap) noexcept override { allocations_.yield(heap); }
  bool let_go(Heap& heap, bool may_wait) noexcept override {
    return verifier_.verify_and_forget(heap, may_wait);
  }

  // Waits for the program's work, and tests every block. The `last` call also ends the checking.
  void verify(bool last);
  [[nodiscard]] std::string evidence();
  // Reports a fault on the host driver. False if the address is in no guard.
  bool touched_guard(Address address, std::optional<bool> wrote);

  WorkObserver& observer() { return *observer_; }

 private:
  State state_;
  Waits waits_{state_};
  Allocations allocations_;
  Frees frees_{state_};
  Verifier verifier_{state_, waits_};
  std::unique_ptr<WorkObserver> observer_ = make_observer(state_);
};

}  // namespace gpuheap::check
