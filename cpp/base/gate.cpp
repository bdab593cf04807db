#include "base/gate.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "base/calling_thread.hpp"

namespace gpuheap::gate {
namespace {

// Both halves of `Traffic` are in one word, so that a launch pays for one atomic step each way.
constexpr std::uint64_t kOneEver = std::uint64_t{1} << 32;
std::atomic<std::uint64_t> calls{0};
std::atomic<int> allowed{0};
std::atomic<std::uint64_t> changes{0};
std::atomic<Preparation> prepare{nullptr};
std::atomic<std::uint32_t> announcements{0};
thread_local int depth = 0;

void announce() {
  ++announcements;
  syscall(SYS_futex, &announcements, FUTEX_WAKE_PRIVATE, INT_MAX);
}

// A thread may wait here for hours, and a signal's handler may then bring it here again, as when
// `exit` runs a function that saves results. A condition variable would not bear that.
void wait_until(const auto& done) {
  const Waiting waiting;
  for (std::uint32_t seen = announcements; !done(); seen = announcements) {
    syscall(SYS_futex, &announcements, FUTEX_WAIT_PRIVATE, seen, nullptr);
  }
}

bool take_allowance() {
  for (int left = allowed; left > 0;) {
    if (allowed.compare_exchange_weak(left, left - 1)) return true;
  }
  return false;
}

}  // namespace

std::atomic<unsigned> raised_flags{0};

void set_preparation(Preparation preparation) { prepare = preparation; }

void set(Flag flag, bool raised) {
  ++changes;
  raised ? raised_flags |= flag : raised_flags &= ~unsigned{flag};
  announce();
}

// A call is counted before it reads the flags, and a mover raises its flag before it reads the
// count. So at least one of them sees the other.
bool Pass::try_enter() {
  if (depth == 0) {
    calls += kOneEver + 1;
    if (raised_flags != 0) [[unlikely]] {
      --calls;
      return false;
    }
  }
  ++depth;
  return true;
}

// The thread is not inside until the end, or the calls of a signal's handler would go unchecked.
void Pass::enter(unsigned heeded, const Naming& naming) {
  for (std::optional<std::uint64_t> prepared_at;;) {
    ++calls;
    const unsigned flags = raised_flags & heeded;
    const std::uint64_t now = changes;
    const bool is_stopped = (flags & kHeld) != 0 || ((flags & kShut) != 0 && !take_allowance());
    const bool is_ready =
        (flags & (kAsleep | kUnmapped)) == 0 && ((flags & kStandIns) == 0 || prepared_at == now);
    if (!is_stopped && is_ready) break;
    --calls;
    if (is_stopped) {
      wait_until([] { return !has(kHeld) && (!has(kShut) || allowed > 0); });
    } else {
      prepare.load()(flags, naming);
      prepared_at = now;
    }
  }
  calls += kOneEver;
  ++depth;
}

Pass::Pass() {
  if (!try_enter()) enter(kShut | kHeld | kAsleep, nullptr);
}

Pass::~Pass() {
  if (--depth == 0) --calls;
}

void wait_while_held() {
  wait_until([] { return !has(kHeld); });
}

bool is_inside() { return depth > 0; }

Bypass::Bypass() { ++depth; }
Bypass::~Bypass() { --depth; }

void allow(int calls_to_allow) {
  allowed = calls_to_allow;
  announce();
}

bool is_allowing() { return allowed > 0; }

Traffic traffic() {
  const std::uint64_t both = calls;
  return {static_cast<std::uint32_t>(both), static_cast<std::uint32_t>(both / kOneEver)};
}

// The child's heaps start empty, so nothing of theirs is paused.
void restart_in_child() {
  raised_flags = 0;
  allowed = 0;
  calls = 0;
}

}  // namespace gpuheap::gate
