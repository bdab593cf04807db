// Launches, copies and fills. The driver refuses a copy or fill that runs past the end of what
// cudaMalloc gave. On the heap it sees only pages, and would overwrite the next block.

#include "frontends/shim/allocations.hpp"
#include "frontends/shim/hooks.hpp"
#include "frontends/shim/room.hpp"

namespace gpuheap::shim {
namespace {

CUresult fill(const Original& original, CUdeviceptr at, Word value, std::size_t count,
              std::size_t unit, Word stream) {
  note_work();
  return overruns(at, count * unit) ? CUDA_ERROR_INVALID_VALUE : original(at, value, count, stream);
}

}  // namespace

CUresult queue_work(const Original& original, Word a, Word b, Word c, Word d, Word e, Word f,
                    Word g, Word h, Word i, Word j, Word k) {
  note_work();
  return original(a, b, c, d, e, f, g, h, i, j, k);
}

CUresult launch_graph(const Original& original, Word graph, Word stream) {
  note_work();
  return with_room([&] { return original(graph, stream); });
}

CUresult copy(const Original& original, CUdeviceptr to, CUdeviceptr from, std::size_t nbytes,
              Word stream) {
  note_work();
  if (overruns(to, nbytes) || overruns(from, nbytes)) return CUDA_ERROR_INVALID_VALUE;
  return original(to, from, nbytes, stream);
}

CUresult fill_8(const Original& original, CUdeviceptr at, Word value, std::size_t count, Word on) {
  return fill(original, at, value, count, 1, on);
}
CUresult fill_16(const Original& original, CUdeviceptr at, Word value, std::size_t count, Word on) {
  return fill(original, at, value, count, 2, on);
}
CUresult fill_32(const Original& original, CUdeviceptr at, Word value, std::size_t count, Word on) {
  return fill(original, at, value, count, 4, on);
}

}  // namespace gpuheap::shim
