// Calls that make, copy and destroy graphs. Ties go to a copy by gpuheap's hand: see
// executables.hpp. A copy that no hook sees gets them from CUDA.

#include "base/gate.hpp"
#include "base/threads.hpp"
#include "frontends/shim/bounds.hpp"
#include "frontends/shim/executables.hpp"
#include "frontends/shim/gpu.hpp"
#include "frontends/shim/hooks.hpp"
#include "frontends/shim/nested_graphs.hpp"
#include "frontends/shim/room.hpp"

namespace gpuheap::shim {
namespace {

void forget(CUgraph graph) {
  forget_ties_of(graph);
  forget_bodies_in(graph);
}

void tie_to_copy(CUgraph source, CUgraph copy, const Untied& untied) {
  if (copy == nullptr) return keep_for_good(untied.all());
  forget(copy);
  const Graphs family = family_of(copy);
  std::ranges::for_each(family, forget);
  const std::map<CUgraph, CUgraph> twins = twins_of(source, copy);
  for (const auto& [graph, ties] : untied.by_graph()) {
    const auto twin = twins.find(graph);
    for (CUgraph each : twin != twins.end() ? Graphs{twin->second} : family) {
      tie_all_to_graph(each, ties);
    }
  }
}

// `call` makes `graph` the child of `*node`, in place of `replaced` if that is not null.
CUresult embed(CUgraph graph, const CUgraphNode* node, CUgraph replaced, const auto& call) {
  expect_children();
  const Graphs going = family_of(replaced);
  std::ranges::for_each(going, forget);
  // A graph that goes in the very call that copies it is left to CUDA.
  const bool is_going = std::ranges::count(going, graph) != 0;
  const Untied untied(is_going ? Graphs() : family_of(graph));
  const CUresult result = call();
  if (result != CUDA_SUCCESS) return result;
  CUgraph child = child_of(*node);
  if (is_going) {
    std::ranges::for_each(family_of(child), forget);
  } else if (const bool was_moved = child == graph; !was_moved) {
    tie_to_copy(graph, child, untied);
  }
  return result;
}

CUresult embed_in_executable(CUgraphExec executable, CUgraphNode node, CUgraph graph,
                             const auto& call) {
  const Untied untied(family_of(graph));
  const CUresult result = call();
  if (result == CUDA_SUCCESS) set_ties_of_node(executable, node, untied.all());
  return result;
}

bool is_of_type(const CUgraphNodeParams* description, CUgraphNodeType type) {
  return description != nullptr && description->type == type;
}

CUresult add_described(CUgraphNode* node, CUgraph parent, const CUgraphNodeParams* description,
                       const auto& call) {
  if (rows_overrun(description)) return CUDA_ERROR_INVALID_VALUE;
  if (is_of_type(description, CU_GRAPH_NODE_TYPE_GRAPH)) {
    return embed(description->graph.graph, node, nullptr, call);
  }
  const CUresult result = call();
  if (result == CUDA_SUCCESS && is_of_type(description, CU_GRAPH_NODE_TYPE_CONDITIONAL)) {
    const CUDA_CONDITIONAL_NODE_PARAMS& made = description->conditional;
    const Graphs bodies(made.phGraph_out, made.phGraph_out + made.size);
    std::ranges::for_each(bodies, forget);
    note_bodies(parent, *node, bodies);
  }
  return result;
}

}  // namespace

CUresult instantiate_graph(const Original& original, CUgraphExec* executable, CUgraph graph, Word a,
                           Word b, Word c) {
  const NoCancelling runs_to_its_end;
  const Graphs family = family_of(graph);
  const Untied untied(family);
  const CUresult result = with_room([&] { return original(executable, graph, a, b, c); }, 0,
                                    Gpu::of(current_context()));
  if (result == CUDA_SUCCESS) follow_executable(*executable, family, untied.all());
  return result;
}

// The driver looks up the addresses of the copies and fills, which must not be paused then.
CUresult update_graph(const Original& original, CUgraphExec executable, CUgraph graph, Word a,
                      Word b) {
  const gate::Pass pass(gate::no_addresses);
  const Graphs family = family_of(graph);
  const Untied untied(family);
  const CUresult result = original(executable, graph, a, b);
  if (result == CUDA_SUCCESS) set_ties_of(executable, family, untied.all());
  return result;
}

CUresult clone_graph(const Original& original, CUgraph* clone, CUgraph graph) {
  const Untied untied(family_of(graph));
  const CUresult result = original(clone, graph);
  if (result == CUDA_SUCCESS) tie_to_copy(graph, *clone, untied);
  return result;
}

CUresult add_child(const Original& original, CUgraphNode* node, CUgraph parent, Word after,
                   Word count, CUgraph graph) {
  return embed(graph, node, nullptr, [&] { return original(node, parent, after, count, graph); });
}

CUresult update_child(const Original& original, CUgraphExec executable, CUgraphNode node,
                      CUgraph graph) {
  const gate::Pass pass(gate::no_addresses);
  return embed_in_executable(executable, node, graph,
                             [&] { return original(executable, node, graph); });
}

CUresult add_any_node(const Original& original, CUgraphNode* node, CUgraph parent, Word after,
                      Word count, CUgraphNodeParams* description) {
  return add_described(node, parent, description, [&] {
    return set_node(original, reinterpret_cast<Word>(node), address_of(parent), after, count,
                    address_of(description), 0);
  });
}

CUresult add_any_node_v2(const Original& original, CUgraphNode* node, CUgraph parent, Word after,
                         Word edges, Word count, CUgraphNodeParams* description) {
  return add_described(node, parent, description, [&] {
    return set_node(original, reinterpret_cast<Word>(node), address_of(parent), after, edges, count,
                    address_of(description));
  });
}

CUresult change_any_node(const Original& original, CUgraphNode node,
                         CUgraphNodeParams* description) {
  if (rows_overrun(description)) return CUDA_ERROR_INVALID_VALUE;
  const auto call = [&] {
    return set_node(original, address_of(node), address_of(description), 0, 0, 0, 0);
  };
  if (!is_of_type(description, CU_GRAPH_NODE_TYPE_GRAPH)) return call();
  return embed(description->graph.graph, &node, child_of(node), call);
}

CUresult update_any_node(const Original& original, CUgraphExec executable, CUgraphNode node,
                         CUgraphNodeParams* description) {
  if (rows_overrun(description)) return CUDA_ERROR_INVALID_VALUE;
  const auto call = [&] {
    return set_node(original, address_of(executable), address_of(node), address_of(description), 0,
                    0, 0);
  };
  if (!is_of_type(description, CU_GRAPH_NODE_TYPE_GRAPH)) return call();
  return embed_in_executable(executable, node, description->graph.graph, call);
}

CUresult create_graph(const Original& original, CUgraph* graph, Word flags) {
  const CUresult result = original(graph, flags);
  if (result == CUDA_SUCCESS) forget(*graph);
  return result;
}

// It forgets the handle first, since another thread may get it as soon as the driver has it back.
CUresult destroy_graph(const Original& original, CUgraph graph) {
  forget(graph);
  return original(graph);
}

CUresult destroy_executable(const Original& original, CUgraphExec executable) {
  return destroy_with_ties(executable, [&] { return original(executable); });
}

}  // namespace gpuheap::shim
