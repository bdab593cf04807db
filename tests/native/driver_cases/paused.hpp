#pragma once

// Programs that stand still until a test has paused them.

#include <pthread.h>

#include <csignal>

#include "common.hpp"

inline void stand_still() {
  std::printf("%d\n", getpid());
  std::fflush(stdout);
  std::getchar();
}

inline CUdeviceptr results_to_save_at_a_signal() {
  static CUdeviceptr results = 0;
  use_primary();
  results = filled(8 * MiB, 7);
  std::atexit([] {
    std::puts("saving");
    std::fflush(stdout);
    SHOW(holds(results, 8 * MiB, 7));
    SHOW(cuMemFree(results));
  });
  std::signal(SIGTERM, [](int) { std::exit(0); });
  return results;
}

inline void signal_while_it_is_held() {
  const CUdeviceptr results = results_to_save_at_a_signal();
  stand_still();
  MUST(cuMemsetD8(results, 7, 16));
}

inline void signal_while_it_is_held_in_a_retain() {
  use_primary();
  filled(MiB, 1);
  std::signal(SIGTERM, [](int) { std::exit(0); });
  stand_still();
  std::thread([] { use_primary(); }).join();
}

inline void hold_pages(bool hold) {
  reinterpret_cast<void (*)(bool)>(dlsym(RTLD_DEFAULT, "simulatedHoldNewPages"))(hold);
}

inline void signal_while_it_wakes() {
  const CUdeviceptr results = results_to_save_at_a_signal();
  stand_still();
  hold_pages(true);
  const std::jthread sender([&, waking = pthread_self()] {
    ask_simulator("simulatedWaitForHeldPage");
    pthread_kill(waking, SIGTERM);
    hold_pages(false);
  });
  MUST(cuMemsetD8(results, 7, 16));
}

inline void show_whether_primary_is_active_later() {
  stand_still();
  unsigned flags = 0;
  int active = 0;
  MUST(cuDevicePrimaryCtxGetState(0, &flags, &active));
  SHOW(active);
}

inline void pause_after_a_reset() {
  use_primary();
  MUST(cuMemFree(filled(MiB, 1)));
  MUST(cuDevicePrimaryCtxReset(0));
  show_whether_primary_is_active_later();
}

inline void pause_after_its_own_context() {
  CUcontext own = nullptr;
  MUST(cuInit(0));
  MUST(cuCtxCreate(&own, nullptr, 0, 0));
  MUST(cuMemFree(filled(MiB, 1)));
  MUST(cuCtxDestroy(own));
  show_whether_primary_is_active_later();
}

inline void retain_in_a_capture() {
  use_primary();
  filled(MiB, 1);
  const CUstream stream = new_stream();
  MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  stand_still();
  use_primary();
  CUgraph graph = nullptr;
  MUST(cuStreamEndCapture(stream, &graph));
  stand_still();
}

// The resume stands at its first new page until the test lets it go on.
inline void reset_during_a_resume() {
  use_primary();
  filled(8 * MiB, 1);
  hold_pages(true);
  stand_still();
  ask_simulator("simulatedWaitForHeldPage");
  std::atomic<bool> resume_went_on{false};
  const std::jthread holder([&] {
    stand_still();
    resume_went_on = true;
    hold_pages(false);
  });
  MUST(cuDevicePrimaryCtxReset(0));
  SHOW(resume_went_on.load());
}
