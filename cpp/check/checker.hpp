#pragma once

#include "check/allocations.hpp"
#include "check/context_end.hpp"
#include "check/frees.hpp"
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

  void passed_over(Heap& heap, Span block) noexcept override {
    forget_poison(heap);
    state_.run([&] {
      state_.blocks.displace(block);
      if (++state_.coverage.unchecked_blocks == 1) state_.evidence.save(state_.coverage);
    });
  }

  void used_on(Address address, Driver& device, const StreamRef& stream) noexcept override {
    state_.run([&] {
      state_.rounds.add_device(device);
      const CheckedPtr block = state_.blocks.around(address);
      if (block == nullptr) return;
      if (stream.kind == StreamKind::Device) block->own = kNoTrack;
      if (block->own == kNoTrack) return;
      Track& user = state_.order.track({&device, stream.handle});
      add_once(block->declared, user.now.track);
      // This is cudaFreeAsync, which must follow every use, those on the block's first stream too.
      if (block->library != Library::Cuda || state_.rounds.capturing()) return;
      Order::learn_kind(user);
      block->own = user.now.track;
    });
  }

  void freed(Heap& heap, Span span, bool captured) noexcept override {
    if (take_freed(state_, span.begin, captured)) return;
    const auto release = [&heap, span] { release_padded(heap, span.begin, Release::InOrder); };
    // The holder of a jammed lock may be about to queue work that touches this block.
    bool is_put_off = false;
    if (state_.has_jammed()) ignoring_errors([&] { is_put_off = state_.run_later(release); });
    if (!is_put_off) release();
  }

  void refused_free(Address address, const Heap* heap) noexcept override {
    const StackId stack = current_stack();
    state_.run([&] {
      const CheckedPtr block = state_.blocks.around(address);
      if (heap != nullptr && (block == nullptr || block->heap != heap)) return;
      const bool again =
          block != nullptr && block->stage != Stage::Live && block->layout.span.begin == address;
      state_.blame_call(stack, again ? "double-free" : "invalid-free", block,
                        {address, address + 1});
    });
  }

  void refused_access(Span span) noexcept override {
    const StackId stack = current_stack();
    state_.run([&] {
      const CheckedPtr block = state_.blocks.around(span.begin);
      if (block == nullptr) return;
      const char* what = block->stage == Stage::Live ? "refused-range" : "refused-stale";
      state_.blame_call(stack, what, block, span);
    });
  }

  void yield(Heap& heap) noexcept override { allocations_.yield(heap); }
  bool let_go(Heap& heap, bool may_wait) noexcept override {
    return verify_and_forget(state_, waits_, heap, may_wait);
  }

  // Waits for the program's work, and tests every block. The `last` call also ends the checking.
  void verify(bool last) { check::verify(state_, waits_, last); }

  // The device's heaps must have been let go.
  void forget_context(Driver& driver) {
    check::forget_context(state_, waits_, driver);
    observer_->graph_made(0, 0);
  }

  // It makes no call to the driver, and so works after the last check too.
  void find_lost_blocks(const Driver* only) {
    const State::Lock lock(state_);
    if (state_.coverage.blocks == 0 || !state_.coverage.stopped_by.empty()) return;
    state_.lost_blocks.find(only);
    state_.evidence.save(state_.coverage);
  }

  [[nodiscard]] std::string evidence() {
    const State::Lock lock(state_);
    return state_.evidence.rows(state_.coverage);
  }

  // Reports a fault on the host driver. False if the address is in no guard.
  bool touched_guard(Address address, std::optional<bool> wrote) {
    const StackId stack = current_stack();
    return state_.ask([&] {
      const CheckedPtr block = state_.blocks.guarded_by(address);
      if (block == nullptr) return false;
      const char* what = !wrote ? "guard-access" : *wrote ? "guard-write" : "guard-read";
      state_.blame_call(stack, what, block, {address, address + 1});
      return block->guard_opened = open_guard(address);
    });
  }

  WorkObserver& observer() { return *observer_; }

 private:
  State state_;
  Waits waits_{state_};
  Allocations allocations_;
  std::unique_ptr<WorkObserver> observer_ = make_observer(state_);
};

}  // namespace gpuheap::check
