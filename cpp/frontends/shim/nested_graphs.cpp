#include "frontends/shim/nested_graphs.hpp"

#include <algorithm>
#include <map>
#include <mutex>

#include "driver/cuda/api.hpp"
#include "driver/driver.hpp"

namespace gpuheap::shim {
namespace {

std::atomic<bool> any_is_nested{false};
std::mutex mutex;
auto& known_bodies = *new std::map<CUgraph, std::map<CUgraphNode, Graphs>>;

bool may_be_nested() { return any_is_nested || !is_behind_shim(); }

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
  for (std::size_t next = 0; may_be_nested() && next < family.size(); ++next) {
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

bool has_node(const Graphs& graphs, std::initializer_list<CUgraphNodeType> of_a_type) {
  const Unwatched own_calls;
  const auto is_one = [&](CUgraphNode node) {
    return std::ranges::count(of_a_type, type_of(node)) > 0;
  };
  return std::ranges::any_of(
      graphs, [&](CUgraph graph) { return std::ranges::any_of(nodes_of(graph), is_one); });
}

std::map<CUgraph, CUgraph> twins_of(CUgraph source, CUgraph copy) {
  const Unwatched own_calls;
  std::map<CUgraph, CUgraph> twins{{source, copy}};
  if (!may_be_nested()) return twins;
  for (CUgraphNode node : nodes_of(source)) {
    CUgraph child = child_of(node);
    CUgraphNode twin = nullptr;
    if (child != nullptr && cuda().cuGraphNodeFindInClone(&twin, node, copy) == CUDA_SUCCESS) {
      twins.merge(twins_of(child, child_of(twin)));
    }
  }
  return twins;
}

}  // namespace gpuheap::shim
