#pragma once

#include <pthread.h>

#include <csignal>
#include <thread>
#include <utility>

#include "base/error.hpp"

namespace gpuheap {

// The program's signals reach the calling thread only after this scope.
class NoSignals {
 public:
  NoSignals() {
    sigset_t all;
    sigfillset(&all);
    for (const int fault : {SIGSEGV, SIGBUS}) sigdelset(&all, fault);  // They are the thread's own.
    pthread_sigmask(SIG_BLOCK, &all, &before_);
  }
  NoSignals(const NoSignals&) = delete;
  NoSignals& operator=(const NoSignals&) = delete;
  ~NoSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

// Starts a thread that the program's signals never reach, and whose errors end nothing but itself.
// A thread inherits its mask, so no signal can slip in while it starts. Throws if the system allows
// no more threads. A name has at most 15 letters.
template <class Body>
void start_quiet_thread(const char* name, Body body) {
  const NoSignals inherited;
  std::thread([name, body = std::move(body)]() mutable {
    pthread_setname_np(pthread_self(), name);
    ignoring_errors(body);
  }).detach();
}

// gpuheap sleeps and reads files in places that cannot be unwound. So `pthread_cancel` takes effect
// after this scope, at the program's own next cancellation point.
class NoCancelling {
 public:
  NoCancelling() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before_); }
  NoCancelling(const NoCancelling&) = delete;
  NoCancelling& operator=(const NoCancelling&) = delete;
  ~NoCancelling() { pthread_setcancelstate(before_, nullptr); }

 private:
  int before_ = PTHREAD_CANCEL_ENABLE;
};

}  // namespace gpuheap
