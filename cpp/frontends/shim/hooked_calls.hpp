#pragma once

// Every symbol of the driver that the shim takes over, and its handler in hooks.hpp. Launches and
// copies are not among them, so those go straight to the driver. A name that ends in `_ptsz` is
// for programs that give each thread its own default stream.

#define GPUHEAP_EXPORTED_CALLS(X)                       \
  X(cuGetProcAddress, get_proc_address)                 \
  X(cuGetProcAddress_v2, get_proc_address_v2)           \
                                                        \
  X(cuMemAlloc_v2, allocate)                            \
  X(cuMemAllocPitch_v2, allocate_pitched)               \
  X(cuMemFree_v2, free)                                 \
  X(cuMemGetInfo_v2, get_info)                          \
                                                        \
  X(cuMemAllocAsync, allocate_async)                    \
  X(cuMemAllocAsync_ptsz, allocate_async)               \
  X(cuMemAllocFromPoolAsync, allocate_from_pool)        \
  X(cuMemAllocFromPoolAsync_ptsz, allocate_from_pool)   \
  X(cuMemFreeAsync, free_async)                         \
  X(cuMemFreeAsync_ptsz, free_async)                    \
  X(cuMemPoolCreate, create_pool)                       \
  X(cuMemPoolDestroy, destroy_pool)                     \
  X(cuMemPoolGetAttribute, get_pool_attribute)          \
  X(cuMemPoolSetAttribute, set_pool_attribute)          \
  X(cuMemPoolTrimTo, trim_pool)                         \
  X(cuStreamSynchronize, synchronize)                   \
  X(cuStreamSynchronize_ptsz, synchronize)              \
  X(cuEventSynchronize, synchronize)                    \
  X(cuCtxSynchronize, synchronize)                      \
                                                        \
  X(cuMemCreate, create_physical)                       \
  X(cuMemRelease, release_physical)                     \
  X(cuMemRetainAllocationHandle, retain_physical)       \
  X(cuMemMap, map_physical)                             \
  X(cuMemUnmap, unmap_physical)                         \
  X(cuMemHostAlloc, allocate_pinned)                    \
  X(cuMemAllocHost_v2, allocate_pinned)                 \
  X(cuMemFreeHost, free_pinned)                         \
                                                        \
  X(cuArrayCreate_v2, retry_with_room)                  \
  X(cuArray3DCreate_v2, retry_with_room)                \
  X(cuMipmappedArrayCreate, retry_with_room)            \
  X(cuCtxSetLimit, retry_with_room)                     \
  X(cuGraphInstantiateWithFlags, retry_with_room)       \
  X(cuGraphInstantiateWithParams, retry_with_room)      \
  X(cuGraphInstantiateWithParams_ptsz, retry_with_room) \
  X(cuGraphUpload, retry_with_room)                     \
  X(cuGraphUpload_ptsz, retry_with_room)                \
  X(cuGraphLaunch, retry_with_room)                     \
  X(cuGraphLaunch_ptsz, retry_with_room)                \
                                                        \
  X(cuMemGetAddressRange_v2, get_address_range)         \
  X(cuPointerGetAttribute, get_attribute)               \
  X(cuPointerGetAttributes, get_attributes)             \
  X(cuPointerSetAttribute, set_attribute)               \
  X(cuIpcGetMemHandle, get_ipc_handle)                  \
  X(cuIpcOpenMemHandle, open_ipc_handle)                \
  X(cuIpcOpenMemHandle_v2, open_ipc_handle)             \
  X(cuIpcCloseMemHandle, close_ipc_handle)              \
                                                        \
  X(cuStreamBeginCapture, begin_capture)                \
  X(cuStreamBeginCapture_ptsz, begin_capture)           \
  X(cuStreamBeginCapture_v2, begin_capture)             \
  X(cuStreamBeginCapture_v2_ptsz, begin_capture)        \
  X(cuStreamBeginCaptureToGraph, begin_capture)         \
  X(cuStreamBeginCaptureToGraph_ptsz, begin_capture)    \
  X(cuStreamEndCapture, end_capture)                    \
  X(cuStreamEndCapture_ptsz, end_capture)               \
  X(cuStreamDestroy_v2, destroy_stream)                 \
  X(cuGraphAddKernelNode, set_node)                     \
  X(cuGraphAddKernelNode_v2, set_node)                  \
  X(cuGraphAddMemcpyNode, set_node)                     \
  X(cuGraphAddMemsetNode, set_node)                     \
  X(cuGraphKernelNodeSetParams, set_node)               \
  X(cuGraphKernelNodeSetParams_v2, set_node)            \
  X(cuGraphMemcpyNodeSetParams, set_node)               \
  X(cuGraphMemsetNodeSetParams, set_node)               \
  X(cuGraphExecKernelNodeSetParams, set_node)           \
  X(cuGraphExecKernelNodeSetParams_v2, set_node)        \
  X(cuGraphExecMemcpyNodeSetParams, set_node)           \
  X(cuGraphExecMemsetNodeSetParams, set_node)           \
                                                        \
  X(cuDevicePrimaryCtxRetain, retain_primary)           \
  X(cuDevicePrimaryCtxRelease, release_primary)         \
  X(cuDevicePrimaryCtxRelease_v2, release_primary)      \
  X(cuDevicePrimaryCtxReset, reset_primary)             \
  X(cuDevicePrimaryCtxReset_v2, reset_primary)          \
  X(cuCtxCreate_v2, create_context)                     \
  X(cuCtxCreate_v3, create_context)                     \
  X(cuCtxDestroy_v2, destroy_context)                   \
  X(cuCtxDestroy, destroy_context)                      \
  X(cuCtxAttach, attach_context)                        \
  X(cuCtxDetach, detach_context)                        \
  X(cuCtxEnablePeerAccess, enable_peer_access)

// Some drivers lack these, and programs test for them with dlsym. The shim cannot export a name for
// only some drivers, so it hooks them in the answers of cuGetProcAddress alone.
#define GPUHEAP_NEWER_CALLS(X)        \
  X(cuCtxSynchronize_v2, synchronize) \
  X(cuCtxCreate_v4, create_context)   \
  X(cuGraphAddNode, set_node)         \
  X(cuGraphAddNode_v2, set_node)      \
  X(cuGraphNodeSetParams, set_node)   \
  X(cuGraphExecNodeSetParams, set_node)

#define GPUHEAP_HOOKED_CALLS(X) GPUHEAP_EXPORTED_CALLS(X) GPUHEAP_NEWER_CALLS(X)
