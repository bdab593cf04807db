#pragma once

// What the calling thread may do. It may hold an interpreter's lock, which it must drop to wait,
// or be running a stream's host function, where no driver call is allowed.

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>

namespace gpuheap {

struct InterpreterLock {
  void* (*release)();        // Returns null if this thread does not hold the lock.
  void (*reacquire)(void*);  // Takes what `release` returned.
  bool (*shutting_down)();
};

void set_interpreter_lock(const InterpreterLock* lock);
bool has_interpreter();

// Nothing waits and no foreign code runs under a heap's lock. Each wait and each call of foreign
// code says so here, and a debug build aborts if the calling thread holds such a lock.
#ifdef NDEBUG
inline void count_heap_locks(int /*more*/) {}
inline void assert_no_heap_lock() {}
#else
void count_heap_locks(int more);
void assert_no_heap_lock();
#endif

// Unlike an id, never given to a second thread, and never zero.
std::uint64_t this_threads_number();

// The scope of a wait. A stream may be running Python, so waiting for it under the GIL deadlocks.
// The GIL comes back at the end of the scope: no other lock may be held then.
class Waiting {
 public:
  Waiting();
  Waiting(const Waiting&) = delete;
  Waiting& operator=(const Waiting&) = delete;
  ~Waiting();

 private:
  const InterpreterLock* lock_;
  void* released_;
};

// A `Waiting` that begins only if the thread comes to call the GPU's driver, which most allocations
// do not. The GIL may be dropped under a lock, so only this scope's end must lie outside all locks.
class LateWaiting {
 public:
  LateWaiting();
  LateWaiting(const LateWaiting&) = delete;
  LateWaiting& operator=(const LateWaiting&) = delete;
  ~LateWaiting();

  // Does nothing outside such a scope. It must be called before foreign code runs inside one.
  static void begin();

 private:
  std::optional<Waiting> waiting_;
};

// The scope of a call that the program made to CUDA. Its caller may hold locks of its own, and does
// not expect the GIL to change hands, so that is neither dropped nor taken.
class ForeignCall {
 public:
  ForeignCall();
  ForeignCall(const ForeignCall&) = delete;
  ForeignCall& operator=(const ForeignCall&) = delete;
  ~ForeignCall();

  static bool active();

 private:
  bool was_active_;
};

// The scope of driver calls that are not the program's own work: gpuheap's housekeeping, or the
// parts of a call that has already been reported as a whole.
class Unwatched {
 public:
  Unwatched();
  Unwatched(const Unwatched&) = delete;
  Unwatched& operator=(const Unwatched&) = delete;
  ~Unwatched();

  static bool active();

 private:
  bool was_active_;
};

// The scope of a function that a stream runs on the host.
class HostFunction {
 public:
  HostFunction();
  HostFunction(const HostFunction&) = delete;
  HostFunction& operator=(const HostFunction&) = delete;
  ~HostFunction();

  // The counter spares the fast path a thread-local lookup, which is a call in a shared library.
  static bool running() { return in_any_thread_.load(std::memory_order_relaxed) > 0 && here(); }

  // Throws inside a host function. `action` completes "Cannot ...".
  static void forbid(const char* action) {
    if (running()) [[unlikely]] {
      refuse(action);
    }
  }

  // Throws if waiting for a stream could take forever: a function that is running when the
  // interpreter shuts down never gets the GIL again.
  static void check_none_is_stranded();

  // Runs a clean-up now or, from inside a host function, on a thread of its own.
  static void run_outside(std::function<void()> cleanup) noexcept;

 private:
  static bool here();
  [[noreturn, gnu::noinline]] static void refuse(const char* action);

  static std::atomic<int> in_any_thread_;
};

}  // namespace gpuheap
