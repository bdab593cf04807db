#pragma once

// Batches of copies, and nodes of any kind. Each call is made to fit its block, and then to run one
// byte past it, and prints whether it was refused.

#include "common.hpp"

// Not every driver has every call, and cuda.h hides the older versions.
template <class... Arguments>
void show_refusal(const char* name, Arguments... arguments) {
  const auto call = reinterpret_cast<CUresult (*)(Arguments...)>(dlsym(RTLD_DEFAULT, name));
  if (call == nullptr) return;
  std::printf("%s = %d\n", name, call(arguments...) == CUDA_ERROR_INVALID_VALUE);
}

inline void batches_that_run_past_the_end() {
  use_primary();
  const CUstream stream = new_stream();
  const CUdeviceptr block = filled(1000, 1), large = filled(8000, 2);
  const size_t none = 0, one = 1, two = 2;
  CUmemcpyAttributes attributes{CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
  for (const size_t past : {0, 1}) {
    const CUdeviceptr to[] = {large + 4000, block + past}, from[] = {large, large};
    const size_t sizes[] = {2000, 1000};
    size_t at_fault = 0;
    show_refusal("cuMemcpyBatchAsync", to, from, sizes, two, &attributes, &none, one, &at_fault,
                 stream);
    SHOW(at_fault == 1);
    show_refusal("cuMemcpyBatchAsync_v2", to, from, sizes, two, &attributes, &none, one, stream);
    show_refusal("cuMemcpyWithAttributesAsync", large, to[1], sizes[1], &attributes, stream);

    // The last row of the second layer begins at (6 + 3) * 100.
    CUDA_MEMCPY3D_BATCH_OP box{};
    box.src.type = box.dst.type = CU_MEMCPY_OPERAND_TYPE_POINTER;
    box.src.op.ptr = {block + 20 + past, 100, 6};
    box.dst.op.ptr = {large};
    box.extent = {80, 4, 2};
    box.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
    show_refusal("cuMemcpy3DBatchAsync", one, &box, &at_fault, none, stream);
    show_refusal("cuMemcpy3DBatchAsync_v2", one, &box, none, stream);
    show_refusal("cuMemcpy3DWithAttributesAsync", &box, none, stream);
  }
  MUST(cuCtxSynchronize());
}

inline void nodes_that_run_past_the_end() {
  const CUcontext context = use_primary();
  const CUdeviceptr block = filled(1000, 1), large = filled(8000, 2);
  const size_t none = 0;
  CUgraphNodeParams fill{CU_GRAPH_NODE_TYPE_MEMSET}, copy{CU_GRAPH_NODE_TYPE_MEMCPY};
  fill.memset = {block, 0, 0, 1, 1000, 1, context};
  copy.memcpy.copyCtx = context;
  CUDA_MEMCPY3D& rows = copy.memcpy.copyParams;
  rows.srcMemoryType = rows.dstMemoryType = CU_MEMORYTYPE_DEVICE;
  rows.srcDevice = large;
  rows.dstDevice = block;
  rows.WidthInBytes = 1000;
  rows.Height = rows.Depth = 1;
  const auto check = [&](CUgraphNodeParams& described, CUdeviceptr& target) {
    CUgraph graph = nullptr;
    CUgraphExec runnable = nullptr;
    CUgraphNode node = nullptr, other = nullptr;
    // The simulated driver makes no such nodes, but has the calls that take one.
    if (dlsym(RTLD_DEFAULT, "simulatedCreateContext") == nullptr) {
      MUST(cuGraphCreate(&graph, 0));
      MUST(cuGraphAddNode(&node, graph, nullptr, nullptr, 0, &described));
      MUST(cuGraphInstantiate(&runnable, graph, 0));
    }
    for (; target <= block + 1; ++target) {
      show_refusal("cuGraphExecNodeSetParams", runnable, node, &described);
      show_refusal("cuGraphNodeSetParams", node, &described);
      show_refusal("cuGraphAddNode", &other, graph, nullptr, none, &described);
      show_refusal("cuGraphAddNode_v2", &other, graph, nullptr, nullptr, none, &described);
    }
  };
  check(fill, fill.memset.dst);
  check(copy, rows.dstDevice);
}
