#pragma once

// Programs that gpuheap's own threads and records must not disturb.

#include <malloc.h>
#include <pthread.h>
#include <sys/resource.h>

#include <array>
#include <csignal>

#include "common.hpp"

inline void signal_that_is_waited_for() {
  use_primary();
  for (const CUstream stream : {new_stream(), new_stream()}) {
    CUdeviceptr block = 0;
    MUST(cuMemAllocAsync(&block, 8 * MiB, stream));
    MUST(cuMemFreeAsync(block, stream));
  }
  sigset_t wanted;
  sigemptyset(&wanted);
  sigaddset(&wanted, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &wanted, nullptr);
  kill(getpid(), SIGTERM);
  SHOW(sigwaitinfo(&wanted, nullptr));
}

// The thread has been asked to end before it makes the calls.
inline void in_a_cancelled_thread(void (*calls)()) {
  const auto work = [](void* same) -> void* {
    pthread_cancel(pthread_self());
    reinterpret_cast<void (*)()>(same)();
    pthread_testcancel();
    return nullptr;
  };
  pthread_t worker{};
  void* outcome = nullptr;
  pthread_create(&worker, nullptr, work, reinterpret_cast<void*>(calls));
  pthread_join(worker, &outcome);
  SHOW(outcome == PTHREAD_CANCELED);
}

inline void thread_that_is_cancelled() {
  static const CUcontext context = use_primary();
  in_a_cancelled_thread([] {
    MUST(cuCtxSetCurrent(context));
    CUdeviceptr block = 0;
    MUST(cuMemAlloc(&block, 4 * MiB));
    MUST(cuMemFree(block));
  });
}

// The checker makes a system call that can be cancelled, to see whether the source still exists.
inline void uploads_of_a_cancelled_thread() {
  static const CUcontext context = use_primary();
  static const CUdeviceptr block = filled(64, 0);
  static void* source = nullptr;
  MUST(cuMemHostAlloc(&source, 64, 0));
  in_a_cancelled_thread([] {
    MUST(cuCtxSetCurrent(context));
    for (int count = 0; count < 2; ++count) MUST(cuMemcpyHtoDAsync(block, source, 64, nullptr));
  });
}

inline void launches_of_a_cancelled_thread() {
  static const CUcontext context = use_primary();
  static std::array<CUdeviceptr, 6> blocks{};
  for (CUdeviceptr& block : blocks) block = filled(16 * MiB, 7);
  in_a_cancelled_thread([] {
    MUST(cuCtxSetCurrent(context));
    CUmodule module = nullptr;
    CUfunction kernel = nullptr;
    MUST(cuModuleLoadData(&module, ""));
    MUST(cuModuleGetFunction(&kernel, module, "write_bytes"));
    long long offset = 0;
    long long count = 4 * MiB;
    int value = 7;
    // A launch on spilled memory is timed, and so waits for the device first.
    for (CUdeviceptr& block : blocks) {
      new Latch(nullptr, /*most_milliseconds=*/50);
      std::array<void*, 4> arguments{&block, &offset, &count, &value};
      MUST(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments.data(), nullptr));
    }
  });
}

// Another thread has filled the queue of a stream that waits for this one to make its `calls`.
// The functions come last, so that it is a mark of the checker's that finds no room.
inline void beside_a_full_queue(auto calls) {
  const CUcontext context = use_primary();
  const CUdeviceptr block = filled(MiB, 0);
  const CUstream stream = new_stream();
  Latch latch(stream, /*most_milliseconds=*/45000);
  std::thread filler([=] {
    MUST(cuCtxSetCurrent(context));
    for (int count = 0; count < 990; ++count) MUST(cuMemsetD8Async(block, 0, 1, stream));
    for (int count = 0; count < 200; ++count) MUST(cuLaunchHostFunc(stream, [](void*) {}, nullptr));
    MUST(cuStreamSynchronize(stream));
  });
  ask_simulator("simulatedWaitForFullQueue");
  calls();
  latch.open = true;
  filler.join();
  SHOW(latch.passed);
}

inline void stream_made_beside_a_full_queue() {
  beside_a_full_queue([] { new_stream(); });
}

inline void memory_used_beside_a_full_queue() {
  use_primary();
  const CUstream stream = new_stream();
  CUdeviceptr large = 0;
  CUdeviceptr small = 0;
  MUST(cuMemAllocAsync(&large, 40 * MiB, stream));
  beside_a_full_queue([&] {
    MUST(cuMemAllocAsync(&small, MiB, stream));
    MUST(cuMemsetD8Async(small, 7, MiB, stream));
    MUST(cuMemFreeAsync(large, stream));
  });
  MUST(cuStreamSynchronize(stream));
  SHOW(holds(filled(40 * MiB, 8), 40 * MiB, 8));
  SHOW(holds(small, MiB, 7));
}

inline void limit_on_the_size_of_files() {
  const rlimit none{};
  use_primary();
  setrlimit(RLIMIT_FSIZE, &none);
  SHOW(holds(filled(MiB, 1), MiB, 1));
  CUdeviceptr block = 0;
  SHOW(cuMemAlloc(&block, size_t{1} << 40));
}

inline void main_thread_that_ends_alone() {
  use_primary();
  SHOW(holds(filled(8 * MiB, 1), 8 * MiB, 1));
  pthread_exit(nullptr);
}

inline long host_bytes_in_use() {
  return static_cast<long>(mallinfo2().uordblks + mallinfo2().hblkhd);
}

// Prints the bytes of host memory that a capture leaves behind.
inline void captures_in_a_loop() {
  constexpr long kCaptures = 4000;
  use_primary();
  filled(MiB, 1);
  const CUstream stream = new_stream();
  const long before = host_bytes_in_use();
  for (long turn = 0; turn < kCaptures; ++turn) {
    CUgraph graph = nullptr;
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    MUST(cuStreamEndCapture(stream, &graph));
    MUST(cuGraphDestroy(graph));
  }
  SHOW((host_bytes_in_use() - before) / kCaptures);
}

inline void fill_in_a_new_thread(CUdeviceptr block, unsigned char value, bool waits) {
  std::thread([=] {
    use_primary();
    MUST(cuMemsetD8Async(block, value, 64, CU_STREAM_PER_THREAD));
    if (waits) MUST(cuStreamSynchronize(CU_STREAM_PER_THREAD));
  }).join();
}

// A server that starts a thread for each request.
inline void threads_with_streams_of_their_own() {
  constexpr long kThreads = 300;
  use_primary();
  const CUdeviceptr block = filled(MiB, 0);
  const auto serve = [&] {
    for (long turn = 0; turn < kThreads; ++turn) fill_in_a_new_thread(block, 1, /*waits=*/true);
  };
  serve();
  const long before = host_bytes_in_use();
  serve();
  SHOW((host_bytes_in_use() - before) / kThreads);
}

inline void thread_that_leaves_its_work_behind() {
  use_primary();
  const CUdeviceptr block = filled(MiB, 0), other = filled(MiB, 0);
  fill_in_a_new_thread(block, 1, /*waits=*/false);
  fill_in_a_new_thread(other, 1, /*waits=*/true);
  fill_in_a_new_thread(block, 2, /*waits=*/true);
  MUST(cuCtxSynchronize());
}
