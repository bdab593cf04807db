#include "check/session.hpp"

#include "runtime/runtime.hpp"

namespace gpuheap::check {
namespace {

struct Session {
  Options options;
  SweeperSource sweeper_of;
  Checker cuda{DriverKind::Cuda, options, sweeper_of};
  Checker host{DriverKind::Host, options, sweeper_of};
};

std::atomic<Session*> session{nullptr};  // Never deleted: blocks are freed until the very end.

}  // namespace

void start(const Options& options, SweeperSource sweeper_of) {
  session = new Session{options, std::move(sweeper_of)};
  runtime().forks().add({.in_child = [] {
    session = new Session{session.load()->options, session.load()->sweeper_of};
  }});
  set_address_hint(Faults::next_rare_address);
  set_work_observers([](DriverKind kind) -> WorkObserver* { return &checker(kind)->observer(); });
  set_allocation_hooks(
      [](const Driver& driver) -> AllocationHook* { return checker(kind_of(driver)); });
}

void start_if_asked() {}

void before_context_ends(Driver& driver) {
  if (Checker* running = checker(kind_of(driver))) running->verify(/*last=*/false);
}

Checker* checker(DriverKind kind) {
  Session* now = session;
  if (now == nullptr) return nullptr;
  return kind == DriverKind::Cuda ? &now->cuda : &now->host;
}

}  // namespace gpuheap::check
