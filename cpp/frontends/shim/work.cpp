// Launches, copies and fills. The driver refuses a copy or fill that runs past the end of what
// cudaMalloc gave. On the heap it sees only pages, and would overwrite the next block.

#include "frontends/shim/bounds.hpp"
#include "frontends/shim/executables.hpp"
#include "frontends/shim/gpu.hpp"
#include "frontends/shim/hooks.hpp"
#include "frontends/shim/passing.hpp"
#include "frontends/shim/room.hpp"

namespace gpuheap::shim {
namespace {

CUresult fill(const Original& original, CUdeviceptr at, Word value, std::size_t count,
              std::size_t unit, Word stream) {
  const Work work(at, at);
  return overruns(at, count * unit) ? CUDA_ERROR_INVALID_VALUE : original(at, value, count, stream);
}

CUresult fill_rows(const Original& original, CUdeviceptr at, std::size_t pitch, Word value,
                   std::size_t width, std::size_t unit, std::size_t height, Word stream) {
  const Work work(at, at);
  const bool refused = rows_overrun(at, pitch, width * unit, height);
  return refused ? CUDA_ERROR_INVALID_VALUE : original(at, pitch, value, width, height, stream);
}

CUresult copy_rows(const Original& original, const auto* copy, Word stream) {
  const Work work([&] {
    return copy != nullptr ? gate::Named({copy->srcDevice, copy->dstDevice}) : gate::Named();
  });
  return rows_overrun(copy) ? CUDA_ERROR_INVALID_VALUE : original(copy, stream);
}

// The driver takes memory at a launch for a graph's own allocations and for a kernel's stacks.
// Nothing can be spilled for that while this thread has a pass, so each attempt takes its own.
CUresult launching_with_room(const auto& attempt) {
  const CUresult result = attempt();
  if (result != CUDA_ERROR_OUT_OF_MEMORY) return result;
  const ForeignCall keeps_the_gil;
  return with_room(attempt, 0, Gpu::of(current_context()));
}

}  // namespace

CUresult launch(const Original& original, CUfunction kernel, Word a, Word b, Word c, Word d, Word e,
                Word f, Word g, Word stream, void** arguments, void** extra) {
  const auto own = [](Word word) {
    return static_cast<std::uint64_t>(static_cast<unsigned>(word));
  };
  return launching_with_room([&] {
    const Work work([&] { return words_of_launch(kernel, arguments, extra); },
                    {address_of(kernel), own(a) * own(b) * own(c), own(g)});
    return original(kernel, a, b, c, d, e, f, g, stream, arguments, extra);
  });
}

CUresult launch_cooperative(const Original& original, CUfunction kernel, Word a, Word b, Word c,
                            Word d, Word e, Word f, Word g, Word stream, void** arguments) {
  return launch(original, kernel, a, b, c, d, e, f, g, stream, arguments, nullptr);
}

CUresult launch_configured(const Original& original, const CUlaunchConfig* configuration,
                           CUfunction kernel, void** arguments, void** extra) {
  if (configuration == nullptr) return original(configuration, kernel, arguments, extra);
  const std::uint64_t grid =
      std::uint64_t{configuration->gridDimX} * configuration->gridDimY * configuration->gridDimZ;
  return launching_with_room([&] {
    const Work work([&] { return words_of_launch(kernel, arguments, extra); },
                    {address_of(kernel), grid, configuration->sharedMemBytes});
    return original(configuration, kernel, arguments, extra);
  });
}

CUresult queue_work(const Original& original, Word a, Word b, Word c, Word d) {
  const Work work([&] { return gate::Named({a, b, c}); });
  return original(a, b, c, d);
}

CUresult queue_opaque_work(const Original& original, Word a, Word b, Word c, Word d, Word e, Word f,
                           Word g, Word h, Word i) {
  const Work work([] { return gate::Named(); });
  return original(a, b, c, d, e, f, g, h, i);
}

// Kernels will reach the memory through what these two make, and not by a pointer of their own.
CUresult describe_memory(const Original& original, Word a, Word b, Word c, Word d, Word e, Word f,
                         Word g, Word h, Word i, Word j, Word k, Word l, Word m, Word n, Word o,
                         Word p) {
  const Work work(b, d);
  for (const Address either : {b, d}) note_handle_of(either);
  return original(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p);
}

CUresult make_texture(const Original& original, Word texture, const CUDA_RESOURCE_DESC* resource,
                      Word reading, Word view) {
  const Address memory = resource != nullptr ? resource->res.linear.devPtr : 0;
  const Work work(memory, 0);
  note_handle_of(memory);
  return original(texture, resource, reading, view);
}

CUresult launch_graph(const Original& original, CUgraphExec graph, CUstream stream) {
  return launching_with_room([&] {
    const Work work([] { return gate::Named(); }, {.is_graph = true});
    return launch_with_ties(graph, original.resolve(stream),
                            [&] { return original(graph, stream); });
  });
}

CUresult copy(const Original& original, CUdeviceptr to, CUdeviceptr from, std::size_t nbytes,
              Word a, Word b) {
  const Work work(to, from);
  if (overruns(to, nbytes) || overruns(from, nbytes)) return CUDA_ERROR_INVALID_VALUE;
  return original(to, from, nbytes, a, b);
}

CUresult copy_from_array(const Original& original, CUdeviceptr to, Word array, Word offset,
                         std::size_t nbytes) {
  const Work work(to, to);
  return overruns(to, nbytes) ? CUDA_ERROR_INVALID_VALUE : original(to, array, offset, nbytes);
}

CUresult copy_to_array(const Original& original, Word array, Word offset, CUdeviceptr from,
                       std::size_t nbytes) {
  const Work work(from, from);
  return overruns(from, nbytes) ? CUDA_ERROR_INVALID_VALUE : original(array, offset, from, nbytes);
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

CUresult fill_rows_8(const Original& original, CUdeviceptr at, std::size_t pitch, Word value,
                     std::size_t width, std::size_t height, Word stream) {
  return fill_rows(original, at, pitch, value, width, 1, height, stream);
}
CUresult fill_rows_16(const Original& original, CUdeviceptr at, std::size_t pitch, Word value,
                      std::size_t width, std::size_t height, Word stream) {
  return fill_rows(original, at, pitch, value, width, 2, height, stream);
}
CUresult fill_rows_32(const Original& original, CUdeviceptr at, std::size_t pitch, Word value,
                      std::size_t width, std::size_t height, Word stream) {
  return fill_rows(original, at, pitch, value, width, 4, height, stream);
}

CUresult copy_2d(const Original& original, const CUDA_MEMCPY2D* copy, Word stream) {
  return copy_rows(original, copy, stream);
}
CUresult copy_3d(const Original& original, const CUDA_MEMCPY3D* copy, Word stream) {
  return copy_rows(original, copy, stream);
}
CUresult copy_3d_between_peers(const Original& original, const CUDA_MEMCPY3D_PEER* copy,
                               Word stream) {
  return copy_rows(original, copy, stream);
}

CUresult copy_between_peers(const Original& original, CUdeviceptr to, Word to_context,
                            CUdeviceptr from, Word from_context, std::size_t nbytes, Word stream) {
  const Work work(to, from);
  if (overruns(to, nbytes) || overruns(from, nbytes)) return CUDA_ERROR_INVALID_VALUE;
  return original(to, to_context, from, from_context, nbytes, stream);
}

}  // namespace gpuheap::shim
