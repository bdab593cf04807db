#include "frontends/shim/nested_graphs.hpp"

#include <algorithm>
#include <map>
#include <mutex>

#include "driver/cuda/api.hpp"

namespace gpuheap::shim {
namespace {

std::atomic<bool> any_is_nested{false};
std::mutex mutex;
auto& known_bodies = *new std::map<CUgraph, std::map<CUgraphNode, Graphs>>;

std::vector<CUgraphNode> nodes_of(CUgraph graph) {
  std::size_t count = 0;
  if (cuda().cuGraphGetNodes(graph, nullptr, &count) != CUDA_SUCCESS || count == 0) return {};
  std::vector<CUgraphNode> nodes(count);
  nodes.resize(cuda().cuGraphGetNodes(graph, nodes.data(), &count) == CUDA_SUCCESS ? count : 0);
  return nodes;
}

CUgraphNodeType type_of(CUgraphNode node) {
  CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
  cuda().cuGraphNodeGetType(node, &type);
  return type;
}

void add_bodies(CUgraph parent, CUgraphNode node, Graphs& family) {
  const std::lock_guard guard(mutex);
  const auto of_parent = known_bodies.find(parent);
  if (of_parent == known_bodies.end()) return;
  std::ranges::copy(of_parent->second[node], std::back_inserter(family));
}

}  // namespace

void expect_children() { any_is_nested = true; }

void note_bodies(CUgraph parent, CUgraphNode node, Graphs bodies) {
  any_is_nested = true;
  const std::lock_guard guard(mutex);
  known_bodies[parent][node] = std::move(bodies);
}

void forget_bodies_in(CUgraph parent) {
  const std::lock_guard guard(mutex);
  known_bodies.erase(parent);
}

CUgraph child_of(CUgraphNode node) {
  const Unwatched own_calls;
  CUgraph child = nullptr;
  if (type_of(node) == CU_GRAPH_NODE_TYPE_GRAPH) cuda().cuGraphChildGraphNodeGetGraph(node, &child);
  return child;
}

Graphs family_of(CUgraph graph) {
  if (graph == nullptr) return {};
  const Unwatched own_calls;
  Graphs family{graph};
  for (std::size_t next = 0; any_is_nested && next < family.size(); ++next) {
    CUgraph parent = family[next];
    for (CUgraphNode node : nodes_of(parent)) {
      if (CUgraph child = child_of(node)) {
        family.push_back(child);
      } else if (type_of(node) == CU_GRAPH_NODE_TYPE_CONDITIONAL) {
        add_bodies(parent, node, family);
      }
    }
  }
  return family;
}

bool has_memory_nodes(const Graphs& graphs) {
  const Unwatched own_calls;
  const auto takes_or_frees = [](CUgraphNode node) {
    const CUgraphNodeType type = type_of(node);
    return type == CU_GRAPH_NODE_TYPE_MEM_ALLOC || type == CU_GRAPH_NODE_TYPE_MEM_FREE;
  };
  return std::ranges::any_of(
      graphs, [&](CUgraph graph) { return std::ranges::any_of(nodes_of(graph), takes_or_frees); });
}

}  // namespace gpuheap::shim
