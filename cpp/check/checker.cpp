#include "check/checker.hpp"

namespace gpuheap::check {

void Checker::verify(bool last) { verifier_.verify(last); }

std::string Checker::evidence() {
  const State::Lock lock(state_);
  return state_.evidence.rows(state_.coverage);
}

void Checker::passed_over(Heap& heap, Span block) noexcept {
  forget_poison(heap);
  state_.run([&] {
    state_.blocks.displace(block);
    if (++state_.coverage.unchecked_blocks == 1) state_.evidence.save(state_.coverage);
  });
}

void Checker::used_on(Address address, Driver& device, const StreamRef& stream) noexcept {
  state_.run([&] {
    state_.rounds.add_device(device);
    const CheckedPtr block = state_.blocks.around(address);
    if (block == nullptr) return;
    if (stream.kind == StreamKind::Device) block->own = kNoTrack;
    if (block->own == kNoTrack) return;
    add_once(block->declared, state_.order.track({&device, stream.handle}).now.track);
  });
}

void Checker::refused_free(Address address, const Heap* heap) noexcept {
  const StackId stack = current_stack();
  state_.run([&] {
    const CheckedPtr block = state_.blocks.around(address);
    if (heap != nullptr && (block == nullptr || block->heap != heap)) return;
    const bool again =
        block != nullptr && block->stage != Stage::Live && block->layout.span.begin == address;
    state_.blame_call(stack, again ? "double-free" : "invalid-free", block, {address, address + 1});
  });
}

void Checker::refused_access(Span span) noexcept {
  const StackId stack = current_stack();
  state_.run([&] {
    const CheckedPtr block = state_.blocks.around(span.begin);
    if (block == nullptr) return;
    const char* what = block->stage == Stage::Live ? "refused-range" : "refused-stale";
    state_.blame_call(stack, what, block, span);
  });
}

bool Checker::touched_guard(Address address, std::optional<bool> wrote) {
  const StackId stack = current_stack();
  bool ours = false;
  state_.run([&] {
    const CheckedPtr block = state_.blocks.guarded_by(address);
    if (block == nullptr) return;
    const char* what = !wrote ? "guard-access" : *wrote ? "guard-write" : "guard-read";
    state_.blame_call(stack, what, block, {address, address + 1});
    block->guard_opened = ours = open_guard(address);
  });
  return ours;
}

}  // namespace gpuheap::check
