#pragma once

// Nodes that hold a graph: children, and conditional nodes, whose one body always runs once.

#include "graphs.hpp"

namespace simulated {

inline Node& node_of(CUgraphNode handle) { return *reinterpret_cast<Node*>(handle); }

inline CUgraphNode add_node(CUgraph parent, CUgraphNodeType type, Graph* inside) {
  return reinterpret_cast<CUgraphNode>(&graph_of(parent).nodes.emplace_back(type, inside));
}

inline void answer(const cuGraphCreate_params& p) {
  *p.phGraph = reinterpret_cast<CUgraph>(new Graph);
}

inline void answer(const cuGraphAddChildGraphNode_params& p) {
  *p.phGraphNode = add_node(p.hGraph, CU_GRAPH_NODE_TYPE_GRAPH, new Graph(graph_of(p.childGraph)));
}

inline void answer(const cuGraphConditionalHandleCreate_params& p) { *p.pHandle_out = 1; }

inline void answer(const cuGraphAddNode_v2_params& p) {
  CUgraphNodeParams& described = *p.nodeParams;
  if (described.type == CU_GRAPH_NODE_TYPE_GRAPH) {
    const bool is_moved = described.reserved1[1] != 0;
    Graph& child = graph_of(described.graph.graph);
    *p.phGraphNode = add_node(p.hGraph, described.type, is_moved ? &child : new Graph(child));
    return;
  }
  require(described.type == CU_GRAPH_NODE_TYPE_CONDITIONAL, CUDA_ERROR_NOT_SUPPORTED);
  *p.phGraphNode = add_node(p.hGraph, described.type, new Graph);
  described.conditional.phGraph_out =
      new CUgraph(reinterpret_cast<CUgraph>(node_of(*p.phGraphNode).inside.get()));
}

inline void answer(const cuGraphGetNodes_params& p) {
  *p.numNodes = graph_of(p.hGraph).nodes.size();
  if (p.nodes == nullptr) return;
  std::ranges::transform(graph_of(p.hGraph).nodes, p.nodes,
                         [](Node& node) { return reinterpret_cast<CUgraphNode>(&node); });
}

inline void answer(const cuGraphNodeFindInClone_params& p) {
  auto& nodes = graph_of(p.hClonedGraph).nodes;
  const auto found = std::ranges::find(nodes, node_of(p.hOriginalNode).number, &Node::number);
  require(found != nodes.end());
  *p.phNode = reinterpret_cast<CUgraphNode>(&*found);
}

inline void answer(const cuGraphNodeGetType_params& p) { *p.type = node_of(p.hNode).type; }

inline void answer(const cuGraphChildGraphNodeGetGraph_params& p) {
  require(node_of(p.hNode).type == CU_GRAPH_NODE_TYPE_GRAPH);
  *p.phGraph = reinterpret_cast<CUgraph>(node_of(p.hNode).inside.get());
}

inline void answer(const cuGraphNodeSetParams_params& p) {
  require(p.nodeParams->type == CU_GRAPH_NODE_TYPE_GRAPH, CUDA_ERROR_NOT_SUPPORTED);
  node_of(p.hNode).inside = std::make_unique<Graph>(graph_of(p.nodeParams->graph.graph));
}

inline void answer(const cuGraphExecChildGraphNodeSetParams_params& p) {
  auto& nodes = graph_of(p.hGraphExec).nodes;
  const auto found = std::ranges::find(nodes, node_of(p.hNode).number, &Node::number);
  require(found != nodes.end());
  found->inside = std::make_unique<Graph>(graph_of(p.childGraph));
}

inline void answer(const cuGraphExecNodeSetParams_params& p) {
  require(p.nodeParams->type == CU_GRAPH_NODE_TYPE_GRAPH, CUDA_ERROR_NOT_SUPPORTED);
  answer(
      cuGraphExecChildGraphNodeSetParams_params{p.hGraphExec, p.hNode, p.nodeParams->graph.graph});
}

}  // namespace simulated
