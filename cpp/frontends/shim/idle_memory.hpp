#pragma once

#include <chrono>
#include <mutex>

namespace gpuheap::shim {

class Gpu;

// cudaFree gives memory back to the device, where other processes and the driver itself can have
// it. Keeping it is what makes the next cudaMalloc fast. So it is kept only while the device has
// several times as much free, and only for as long as the program goes on reusing it.
class IdleMemory {
 public:
  // Memory that is not reused is back with the driver after at most twice this time.
  static constexpr std::chrono::milliseconds kPeriod{500};

  explicit IdleMemory(Gpu& gpu) : gpu_(gpu) {}

  void taken(std::size_t nbytes);
  void freed(std::size_t nbytes);
  void release_if_crowding();
  // Gives the driver what CUDA's calls have freed and the device is done with. It does not wait.
  void release();

  static bool exists_anywhere();

  // The driver shuts down in a handler of `exit`, and no thread of ours may be inside it then.
  static void stop_at_exit();
  static bool process_is_exiting();

 private:
  void release_when_unused();

  Gpu& gpu_;
  std::mutex mutex_;
  std::size_t bytes_ = 0;
  std::size_t unused_bytes_ = 0;  // The least of `bytes_` in the present period.
  bool is_watched_ = false;
  std::size_t device_free_ = 0;
  std::size_t held_when_asked_ = 0;  // Asking the driver is slow, so its answer is kept.
};

}  // namespace gpuheap::shim
