#pragma once

// Legacy IPC between this program and a child.

#include <optional>

#include "other_captures.hpp"

inline int run_receiver(const CUipcMemHandle& handle, bool keeps_environment) {
  std::string hex;
  for (const unsigned char byte : handle.reserved)
    hex += {char('a' + byte / 16), char('a' + byte % 16)};
  std::string name = "receive",
              search_path = std::string("LD_LIBRARY_PATH=") + (words[2] ? words[2] : "");
  char* arguments[] = {words[0], name.data(), hex.data(), nullptr};
  char* bare[] = {search_path.data(), nullptr};
  pid_t child = 0;
  int status = 0;
  std::fflush(stdout);
  posix_spawn(&child, words[0], nullptr, nullptr, arguments, keeps_environment ? environ : bare);
  waitpid(child, &status, 0);
  return status;
}

inline void receive() {
  use_primary();
  CUipcMemHandle handle{};
  for (int i = 0; i < 64; ++i)
    handle.reserved[i] = (words[2][2 * i] - 'a') * 16 + words[2][2 * i + 1] - 'a';
  CUdeviceptr block = 0, again = 0;
  const CUresult opened = cuIpcOpenMemHandle(&block, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  SHOW(opened == CUDA_SUCCESS);
  if (opened != CUDA_SUCCESS) return;
  MUST(cuIpcOpenMemHandle(&again, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
  SHOW(again == block);
  MUST(cuIpcCloseMemHandle(again));
  SHOW(holds(block, 3000, 2));
  MUST(cuMemsetD8(block, 8, 3000));
  std::optional<CaptureInAnotherThread> capture;
  if (std::getenv("CLOSES_IN_A_CAPTURE") != nullptr) capture.emplace();
  size_t size = 0;
  MUST(cuMemGetAddressRange(&again, &size, block));
  SHOW(cuIpcCloseMemHandle(block));
  if (capture) SHOW(cuMemGetAddressRange(&again, &size, block) == CUDA_SUCCESS);
}

// The block lies between two others. With a third argument the receiver has only that search path.
inline void send() {
  use_primary();
  for (const size_t size : {size_t{3000}, 5 * MiB + 3000}) {
    const CUdeviceptr before = filled(size, 1), block = filled(size, 2), after = filled(size, 3);
    CUipcMemHandle handle{};
    MUST(cuIpcGetMemHandle(&handle, block));
    SHOW(run_receiver(handle, words[2] == nullptr));
    SHOW(holds(before, size, 1) && holds(after, size, 3));
    SHOW(holds(block, 3000, 8));
  }
}
