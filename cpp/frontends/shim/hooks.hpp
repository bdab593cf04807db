#pragma once

// The handlers of the driver's calls. Each takes the driver's own function, and then the call's
// arguments. Whatever a handler cannot do as the driver would, it leaves to that function.

#include <cuda.h>

#include <cstdint>

#include "base/units.hpp"
#include "driver/streams.hpp"

namespace gpuheap::shim {

struct Original {
  void* function = nullptr;
  bool per_thread = false;  // Whether stream 0 means the calling thread's own stream.

  template <class... Arguments>
  CUresult operator()(Arguments... arguments) const {
    return reinterpret_cast<CUresult (*)(Arguments...)>(function)(arguments...);
  }
  [[nodiscard]] StreamHandle resolve(CUstream stream) const {
    return resolve_default(reinterpret_cast<StreamHandle>(stream), per_thread);
  }
};

// An argument that a handler only passes on. Integers and pointers take a word each and the caller
// clears them away, so one handler with words to spare serves calls of several signatures.
using Word = std::uintptr_t;

// While this is set, the calling thread allocates from the driver and is told the driver's figures.
// It is for an allocator whose memory the heap already counts. Returns the previous setting.
bool set_bypassed(bool bypassed);
bool is_bypassed();

// For a process that has the driver without the shim: hooks the calls that are only watched, in the
// libraries that have found them already too. Returns whether that has been done.
bool watch_loaded_driver();
Address hook_in_place_of(Address function);  // Or that address itself, if it has no hook.

// hooks.cpp
CUresult get_proc_address(const Original&, const char*, void**, int, cuuint64_t);
CUresult get_proc_address_v2(const Original&, const char*, void**, int, cuuint64_t, Word);

// plain.cpp
CUresult allocate(const Original&, CUdeviceptr*, std::size_t);
CUresult allocate_pitched(const Original&, CUdeviceptr*, std::size_t*, std::size_t, std::size_t,
                          unsigned);
CUresult free(const Original&, CUdeviceptr);

// room.cpp
CUresult get_info(const Original&, std::size_t*, std::size_t*);
CUresult retry_with_room(const Original&, Word, Word, Word);
CUresult synchronize(const Original&, Word);

// stream_ordered.cpp
CUresult allocate_async(const Original&, CUdeviceptr*, std::size_t, CUstream);
CUresult allocate_from_pool(const Original&, CUdeviceptr*, std::size_t, CUmemoryPool, CUstream);
CUresult free_async(const Original&, CUdeviceptr, CUstream);

// pools.cpp
CUresult create_pool(const Original&, CUmemoryPool*, const CUmemPoolProps*);
CUresult destroy_pool(const Original&, CUmemoryPool);
CUresult get_pool_attribute(const Original&, CUmemoryPool, CUmemPool_attribute, void*);
CUresult set_pool_attribute(const Original&, CUmemoryPool, CUmemPool_attribute, void*);
CUresult trim_pool(const Original&, CUmemoryPool, std::size_t);

// physical.cpp
using Physical = CUmemGenericAllocationHandle;
CUresult create_physical(const Original&, Physical*, std::size_t, const CUmemAllocationProp*, Word);
CUresult release_physical(const Original&, Physical);
CUresult retain_physical(const Original&, Physical*, void*);
CUresult map_physical(const Original&, CUdeviceptr, std::size_t, std::size_t, Physical, Word);
CUresult unmap_physical(const Original&, CUdeviceptr, std::size_t);

// pinned.cpp
CUresult allocate_pinned(const Original&, void**, std::size_t, Word);
CUresult free_pinned(const Original&, void*);

// streams.cpp
CUresult create_stream(const Original&, CUstream*, Word, Word);

// work.cpp
CUresult launch(const Original&, CUfunction, Word, Word, Word, Word, Word, Word, Word, Word, void**,
                void**);
CUresult launch_cooperative(const Original&, CUfunction, Word, Word, Word, Word, Word, Word, Word,
                            Word, void**);
CUresult launch_configured(const Original&, const CUlaunchConfig*, CUfunction, void**, void**);
CUresult queue_work(const Original&, Word, Word, Word, Word);  // Its addresses are among these.
CUresult describe_memory(const Original&, Word, Word, Word, Word, Word, Word, Word, Word, Word,
                         Word, Word, Word, Word, Word, Word, Word);
CUresult make_texture(const Original&, Word, const CUDA_RESOURCE_DESC*, Word, Word);
CUresult queue_opaque_work(const Original&, Word, Word, Word, Word, Word, Word, Word, Word, Word);
CUresult launch_graph(const Original&, CUgraphExec, CUstream);
CUresult copy(const Original&, CUdeviceptr, CUdeviceptr, std::size_t, Word, Word);
CUresult copy_from_array(const Original&, CUdeviceptr, Word, Word, std::size_t);
CUresult copy_to_array(const Original&, Word, Word, CUdeviceptr, std::size_t);
CUresult fill_8(const Original&, CUdeviceptr, Word, std::size_t, Word);
CUresult fill_16(const Original&, CUdeviceptr, Word, std::size_t, Word);
CUresult fill_32(const Original&, CUdeviceptr, Word, std::size_t, Word);
CUresult fill_rows_8(const Original&, CUdeviceptr, std::size_t, Word, std::size_t, std::size_t,
                     Word);
CUresult fill_rows_16(const Original&, CUdeviceptr, std::size_t, Word, std::size_t, std::size_t,
                      Word);
CUresult fill_rows_32(const Original&, CUdeviceptr, std::size_t, Word, std::size_t, std::size_t,
                      Word);
CUresult copy_2d(const Original&, const CUDA_MEMCPY2D*, Word);
CUresult copy_between_peers(const Original&, CUdeviceptr, Word, CUdeviceptr, Word, std::size_t,
                            Word);
CUresult copy_3d_between_peers(const Original&, const CUDA_MEMCPY3D_PEER*, Word);
CUresult copy_3d(const Original&, const CUDA_MEMCPY3D*, Word);

// batches.cpp
struct BoxCopy;
CUresult copy_batch(const Original&, const CUdeviceptr*, const CUdeviceptr*, const std::size_t*,
                    std::size_t, Word, Word, Word, std::size_t*, Word);
CUresult copy_batch_v2(const Original&, const CUdeviceptr*, const CUdeviceptr*, const std::size_t*,
                       std::size_t, Word, Word, Word, Word);
CUresult copy_boxes(const Original&, std::size_t, const BoxCopy*, std::size_t*, Word, Word);
CUresult copy_boxes_v2(const Original&, std::size_t, const BoxCopy*, Word, Word);
CUresult copy_box(const Original&, const BoxCopy*, Word, Word);

// attributes.cpp
CUresult get_address_range(const Original&, CUdeviceptr*, std::size_t*, CUdeviceptr);
CUresult get_attribute(const Original&, void*, CUpointer_attribute, CUdeviceptr);
CUresult get_attributes(const Original&, unsigned, CUpointer_attribute*, void**, CUdeviceptr);
CUresult set_attribute(const Original&, const void*, CUpointer_attribute, CUdeviceptr);
CUresult get_handle_for_range(const Original&, Word, CUdeviceptr, std::size_t, Word, Word);

// ipc.cpp
CUresult get_ipc_handle(const Original&, CUipcMemHandle*, CUdeviceptr);
CUresult open_ipc_handle(const Original&, CUdeviceptr*, CUipcMemHandle, unsigned);
CUresult close_ipc_handle(const Original&, CUdeviceptr);

// captures.cpp
CUresult begin_capture(const Original&, CUstream, Word, Word, Word, Word, Word);
CUresult end_capture(const Original&, CUstream, CUgraph*);
CUresult destroy_stream(const Original&, CUstream);
CUresult set_node(const Original&, Word, Word, Word, Word, Word, Word);

// graphs.cpp
CUresult instantiate_graph(const Original&, CUgraphExec*, CUgraph, Word, Word, Word);
CUresult update_graph(const Original&, CUgraphExec, CUgraph, Word, Word);
CUresult clone_graph(const Original&, CUgraph*, CUgraph);
CUresult add_child(const Original&, CUgraphNode*, CUgraph, Word, Word, CUgraph);
CUresult update_child(const Original&, CUgraphExec, CUgraphNode, CUgraph);
CUresult add_any_node(const Original&, CUgraphNode*, CUgraph, Word, Word, CUgraphNodeParams*);
CUresult add_any_node_v2(const Original&, CUgraphNode*, CUgraph, Word, Word, Word,
                         CUgraphNodeParams*);
CUresult change_any_node(const Original&, CUgraphNode, CUgraphNodeParams*);
CUresult update_any_node(const Original&, CUgraphExec, CUgraphNode, CUgraphNodeParams*);
CUresult create_graph(const Original&, CUgraph*, Word);
CUresult destroy_graph(const Original&, CUgraph);
CUresult destroy_executable(const Original&, CUgraphExec);

// contexts.cpp
CUresult retain_primary(const Original&, CUcontext*, CUdevice);
CUresult release_primary(const Original&, CUdevice);
CUresult reset_primary(const Original&, CUdevice);
CUresult create_context(const Original&, Word, Word, Word, Word, Word);
CUresult destroy_context(const Original&, CUcontext);
CUresult destroy_green_context(const Original&, CUgreenCtx);
CUresult attach_context(const Original&, CUcontext*, unsigned);
CUresult detach_context(const Original&, CUcontext);
CUresult enable_peer_access(const Original&, CUcontext, unsigned);

}  // namespace gpuheap::shim
