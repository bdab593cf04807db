#pragma once

#include "driver/driver.hpp"
#include "gpuheap/detail/sweep.cuh"

namespace gpuheap {

// Runs sweeps on a device. A sweep is one launch that poisons, tests or probes a list of ranges.
class Sweeper {
 public:
  virtual ~Sweeper() = default;

  virtual void queue(const sweep::Sweep& sweep, StreamHandle stream) = 0;
  // Sweeps on the checker's own stream. The fence covers them all, or is null if they are done.
  virtual void queue_aside(const sweep::Sweep& sweep) = 0;
  virtual std::unique_ptr<Fence> fence_aside() = 0;
  // `word` is pinned memory.
  virtual void queue_store(Address word, std::uint32_t value, StreamHandle stream) = 0;
};

std::unique_ptr<Sweeper> host_sweeper(Driver& driver);
// `image` is the machine code of gpuheap_sweep. The sweeper lasts as long as the heap's context.
std::unique_ptr<Sweeper> cuda_sweeper(Driver& driver, const void* image);

}  // namespace gpuheap
