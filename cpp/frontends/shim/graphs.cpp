// Calls that make, copy and destroy graphs. Ties go to a copy by gpuheap's hand: see
// executables.hpp. A child graph is left to CUDA, since it can be copied or removed through its
// parent in many ways.

#include "base/gate.hpp"
#include "base/threads.hpp"
#include "frontends/shim/executables.hpp"
#include "frontends/shim/gpu.hpp"
#include "frontends/shim/hooks.hpp"
#include "frontends/shim/room.hpp"

namespace gpuheap::shim {

CUresult instantiate_graph(const Original& original, CUgraphExec* executable, CUgraph graph, Word a,
                           Word b, Word c) {
  const NoCancelling runs_to_its_end;
  const Untied untied(graph);
  const CUresult result = with_room([&] { return original(executable, graph, a, b, c); }, 0,
                                    Gpu::of(current_context()));
  if (result == CUDA_SUCCESS) set_ties_of(*executable, untied.ties());
  return result;
}

// The driver looks up the addresses of the copies and fills, which must not be paused then.
CUresult update_graph(const Original& original, CUgraphExec executable, CUgraph graph, Word a,
                      Word b) {
  const gate::Pass pass(gate::no_addresses);
  const Untied untied(graph);
  const CUresult result = original(executable, graph, a, b);
  if (result == CUDA_SUCCESS) set_ties_of(executable, untied.ties());
  return result;
}

CUresult clone_graph(const Original& original, CUgraph* clone, CUgraph graph) {
  const Untied untied(graph);
  const CUresult result = original(clone, graph);
  if (result != CUDA_SUCCESS) return result;
  forget_ties_of(*clone);
  tie_all_to_graph(*clone, untied.ties());
  return result;
}

CUresult create_graph(const Original& original, CUgraph* graph, Word flags) {
  const CUresult result = original(graph, flags);
  if (result == CUDA_SUCCESS) forget_ties_of(*graph);
  return result;
}

// Both forget the handle first, since another thread may get it as soon as the driver has it back.
CUresult destroy_graph(const Original& original, CUgraph graph) {
  forget_ties_of(graph);
  return original(graph);
}

CUresult destroy_executable(const Original& original, CUgraphExec executable) {
  set_ties_of(executable, {});
  return original(executable);
}

}  // namespace gpuheap::shim
