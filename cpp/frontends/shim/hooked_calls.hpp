#pragma once

// Every symbol of the driver that the shim takes over, and its handler in hooks.hpp or bounds.hpp.

// A call with a stream and one without, each with its form for programs that give every thread its
// own default stream.
#define GPUHEAP_ORDERED(X, name, handler) X(name, handler) X(name##_ptsz, handler)
#define GPUHEAP_BLOCKING(X, name, handler) X(name, handler) X(name##_ptds, handler)

// clang-format off
// These queue work. They do not use the heap, and the checker must see them as they were made.
#define GPUHEAP_WORK_CALLS(X)                                       \
  GPUHEAP_ORDERED(X, cuLaunchKernel, launch)                        \
  GPUHEAP_ORDERED(X, cuLaunchKernelEx, launch_configured)           \
  GPUHEAP_ORDERED(X, cuLaunchCooperativeKernel, launch_cooperative) \
  GPUHEAP_BLOCKING(X, cuMemcpy, copy)                               \
  GPUHEAP_ORDERED(X, cuMemcpyAsync, copy)                           \
  GPUHEAP_BLOCKING(X, cuMemcpyHtoD_v2, copy)                        \
  GPUHEAP_ORDERED(X, cuMemcpyHtoDAsync_v2, copy)                    \
  GPUHEAP_BLOCKING(X, cuMemcpyDtoH_v2, copy)                        \
  GPUHEAP_ORDERED(X, cuMemcpyDtoHAsync_v2, copy)                    \
  GPUHEAP_BLOCKING(X, cuMemcpyDtoD_v2, copy)                        \
  GPUHEAP_ORDERED(X, cuMemcpyDtoDAsync_v2, copy)                    \
  GPUHEAP_BLOCKING(X, cuMemsetD8_v2, fill_8)                        \
  GPUHEAP_ORDERED(X, cuMemsetD8Async, fill_8)                       \
  GPUHEAP_BLOCKING(X, cuMemsetD16_v2, fill_16)                      \
  GPUHEAP_ORDERED(X, cuMemsetD16Async, fill_16)                     \
  GPUHEAP_BLOCKING(X, cuMemsetD32_v2, fill_32)                      \
  GPUHEAP_ORDERED(X, cuMemsetD32Async, fill_32)                     \
  GPUHEAP_BLOCKING(X, cuMemsetD2D8_v2, fill_rows_8)                 \
  GPUHEAP_ORDERED(X, cuMemsetD2D8Async, fill_rows_8)                \
  GPUHEAP_BLOCKING(X, cuMemsetD2D16_v2, fill_rows_16)               \
  GPUHEAP_ORDERED(X, cuMemsetD2D16Async, fill_rows_16)              \
  GPUHEAP_BLOCKING(X, cuMemsetD2D32_v2, fill_rows_32)               \
  GPUHEAP_ORDERED(X, cuMemsetD2D32Async, fill_rows_32)              \
  GPUHEAP_BLOCKING(X, cuMemcpy2D_v2, copy_2d)                       \
  GPUHEAP_BLOCKING(X, cuMemcpy2DUnaligned_v2, copy_2d)              \
  GPUHEAP_BLOCKING(X, cuMemcpy3D_v2, copy_3d)                       \
  GPUHEAP_BLOCKING(X, cuMemcpyPeer, copy_between_peers)             \
  GPUHEAP_BLOCKING(X, cuMemcpy3DPeer, copy_3d_between_peers)        \
  GPUHEAP_BLOCKING(X, cuMemcpyAtoD_v2, copy_from_array)             \
  GPUHEAP_ORDERED(X, cuMemcpy2DAsync_v2, copy_2d)                   \
  GPUHEAP_ORDERED(X, cuMemcpy3DAsync_v2, copy_3d)                   \
  GPUHEAP_ORDERED(X, cuMemcpyPeerAsync, copy_between_peers)         \
  GPUHEAP_ORDERED(X, cuMemcpy3DPeerAsync, copy_3d_between_peers)    \
  X(cuMemcpyBatchAsync, copy_batch)                                 \
  X(cuMemcpyBatchAsync_ptsz, copy_batch)                            \
  GPUHEAP_ORDERED(X, cuMemcpyBatchAsync_v2, copy_batch_v2)          \
  X(cuMemcpy3DBatchAsync, copy_boxes)                               \
  X(cuMemcpy3DBatchAsync_ptsz, copy_boxes)                          \
  GPUHEAP_ORDERED(X, cuMemcpy3DBatchAsync_v2, copy_boxes_v2)        \
  GPUHEAP_ORDERED(X, cuMemcpyWithAttributesAsync, copy)             \
  GPUHEAP_ORDERED(X, cuMemcpy3DWithAttributesAsync, copy_box)       \
  GPUHEAP_BLOCKING(X, cuMemcpyDtoA_v2, copy_to_array)               \
  X(cuLaunchCooperativeKernelMultiDevice, queue_opaque_work)        \
  X(cuLaunch, queue_opaque_work)                                    \
  X(cuLaunchGrid, queue_opaque_work)                                \
  X(cuLaunchGridAsync, queue_opaque_work)                           \
  GPUHEAP_ORDERED(X, cuMemBatchDecompressAsync, queue_opaque_work)  \
  X(cuStreamWriteValue32, queue_work)                               \
  X(cuStreamWriteValue32_ptsz, queue_work)                          \
  GPUHEAP_ORDERED(X, cuStreamWriteValue32_v2, queue_work)           \
  X(cuStreamWriteValue64, queue_work)                               \
  X(cuStreamWriteValue64_ptsz, queue_work)                          \
  GPUHEAP_ORDERED(X, cuStreamWriteValue64_v2, queue_work)           \
  X(cuStreamWaitValue32, queue_work)                                \
  X(cuStreamWaitValue32_ptsz, queue_work)                           \
  GPUHEAP_ORDERED(X, cuStreamWaitValue32_v2, queue_work)            \
  X(cuStreamWaitValue64, queue_work)                                \
  X(cuStreamWaitValue64_ptsz, queue_work)                           \
  GPUHEAP_ORDERED(X, cuStreamWaitValue64_v2, queue_work)            \
  X(cuStreamBatchMemOp, queue_opaque_work)                          \
  X(cuStreamBatchMemOp_ptsz, queue_opaque_work)                     \
  GPUHEAP_ORDERED(X, cuStreamBatchMemOp_v2, queue_opaque_work)      \
  GPUHEAP_ORDERED(X, cuLaunchHostFunc, queue_work)                  \
  GPUHEAP_ORDERED(X, cuLaunchHostFunc_v2, queue_work)               \
  GPUHEAP_ORDERED(X, cuStreamAddCallback, queue_work)               \
  X(cuTexObjectCreate, make_texture)                                \
  X(cuTensorMapEncodeTiled, describe_memory)                        \
  X(cuTensorMapEncodeIm2col, describe_memory)                       \
  X(cuTensorMapEncodeIm2colWide, describe_memory)                   \
  X(cuTensorMapReplaceAddress, describe_memory)

// Their handlers only watch, so they can be hooked in a process that has used the driver already.
#define GPUHEAP_WATCHED_CALLS(X)                                   \
  GPUHEAP_WORK_CALLS(X)                                            \
  X(cuGetProcAddress, get_proc_address)                            \
  X(cuGetProcAddress_v2, get_proc_address_v2)                      \
                                                                   \
  X(cuStreamBeginCapture, begin_capture)                           \
  X(cuStreamBeginCapture_ptsz, begin_capture)                      \
  GPUHEAP_ORDERED(X, cuStreamBeginCapture_v2, begin_capture)       \
  GPUHEAP_ORDERED(X, cuStreamBeginCaptureToGraph, begin_capture)   \
  GPUHEAP_ORDERED(X, cuStreamEndCapture, end_capture)              \
  X(cuStreamCreate, create_stream)                                 \
  X(cuStreamCreateWithPriority, create_stream)                     \
  X(cuStreamDestroy_v2, destroy_stream)                            \
  X(cuGraphAddKernelNode, set_node)                                \
  X(cuGraphAddKernelNode_v2, set_node)                             \
  X(cuGraphAddMemcpyNode, add_copy_node)                           \
  X(cuGraphAddMemsetNode, add_fill_node)                           \
  X(cuGraphKernelNodeSetParams, set_node)                          \
  X(cuGraphKernelNodeSetParams_v2, set_node)                       \
  X(cuGraphMemcpyNodeSetParams, change_copy_node)                  \
  X(cuGraphMemsetNodeSetParams, change_fill_node)                  \
  X(cuGraphExecKernelNodeSetParams, set_node)                      \
  X(cuGraphExecKernelNodeSetParams_v2, set_node)                   \
  X(cuGraphExecMemcpyNodeSetParams, update_copy_node)              \
  X(cuGraphExecMemsetNodeSetParams, update_fill_node)              \
  GPUHEAP_ORDERED(X, cuStreamBeginRecaptureToGraph, begin_capture) \
  X(cuGraphAddNode, add_any_node)                                  \
  X(cuGraphAddNode_v2, add_any_node_v2)                            \
  X(cuGraphAddNode_v3, add_any_node_v2)                            \
  X(cuGraphNodeSetParams, change_any_node)                         \
  X(cuGraphNodeSetParams_v2, change_any_node)                      \
  X(cuGraphExecNodeSetParams, update_any_node)                     \
  X(cuGraphExecUpdate, update_graph)                               \
  X(cuGraphExecUpdate_v2, update_graph)                            \
  X(cuCtxDestroy_v2, destroy_context)                              \
  X(cuCtxDestroy, destroy_context)                                 \
  X(cuGreenCtxDestroy, destroy_green_context)                      \
                                                                   \
  X(cuGraphInstantiate, instantiate_graph)                         \
  X(cuGraphInstantiate_v2, instantiate_graph)                      \
  X(cuGraphInstantiateWithFlags, instantiate_graph)                \
  X(cuGraphInstantiateWithParams, instantiate_graph)               \
  X(cuGraphInstantiateWithParams_ptsz, instantiate_graph)          \
  X(cuGraphClone, clone_graph)                                     \
  X(cuGraphAddChildGraphNode, add_child) \
  X(cuGraphExecChildGraphNodeSetParams, update_child) \
  X(cuGraphCreate, create_graph)                                   \
  X(cuGraphDestroy, destroy_graph)                                 \
  X(cuGraphExecDestroy, destroy_executable)                        \
  GPUHEAP_ORDERED(X, cuGraphLaunch, launch_graph)                  \
                                                                   \
  X(cuMemGetAddressRange_v2, get_address_range)                    \
  X(cuPointerGetAttribute, get_attribute)                          \
  X(cuPointerGetAttributes, get_attributes)                        \
  X(cuPointerSetAttribute, set_attribute)                          \
  X(cuMemGetHandleForAddressRange, get_handle_for_range)

// Their handlers serve memory, or keep count of it.
#define GPUHEAP_SERVED_CALLS(X)                                     \
  X(cuMemAlloc_v2, allocate)                                        \
  X(cuMemAllocPitch_v2, allocate_pitched)                           \
  X(cuMemFree_v2, free)                                             \
  X(cuMemGetInfo_v2, get_info)                                      \
                                                                    \
  GPUHEAP_ORDERED(X, cuMemAllocAsync, allocate_async)               \
  GPUHEAP_ORDERED(X, cuMemAllocFromPoolAsync, allocate_from_pool)   \
  GPUHEAP_ORDERED(X, cuMemFreeAsync, free_async)                    \
  X(cuMemPoolCreate, create_pool)                                   \
  X(cuMemPoolDestroy, destroy_pool)                                 \
  X(cuMemPoolGetAttribute, get_pool_attribute)                      \
  X(cuMemPoolSetAttribute, set_pool_attribute)                      \
  X(cuMemPoolTrimTo, trim_pool)                                     \
  GPUHEAP_ORDERED(X, cuStreamSynchronize, synchronize)              \
  X(cuEventSynchronize, synchronize)                                \
  X(cuCtxSynchronize, synchronize)                                  \
  X(cuCtxSynchronize_v2, synchronize)                               \
                                                                    \
  X(cuMemCreate, create_physical)                                   \
  X(cuMemRelease, release_physical)                                 \
  X(cuMemRetainAllocationHandle, retain_physical)                   \
  X(cuMemMap, map_physical)                                         \
  X(cuMemUnmap, unmap_physical)                                     \
  X(cuMemHostAlloc, allocate_pinned)                                \
  X(cuMemAllocHost_v2, allocate_pinned)                             \
  X(cuMemFreeHost, free_pinned)                                     \
                                                                    \
  X(cuArrayCreate_v2, retry_with_room)                              \
  X(cuArray3DCreate_v2, retry_with_room)                            \
  X(cuMipmappedArrayCreate, retry_with_room)                        \
  X(cuCtxSetLimit, retry_with_room)                                 \
  GPUHEAP_ORDERED(X, cuGraphUpload, retry_with_room)                \
                                                                    \
  X(cuIpcGetMemHandle, get_ipc_handle)                              \
  X(cuIpcOpenMemHandle, open_ipc_handle)                            \
  X(cuIpcOpenMemHandle_v2, open_ipc_handle)                         \
  X(cuIpcCloseMemHandle, close_ipc_handle)                          \
                                                                    \
  X(cuDevicePrimaryCtxRetain, retain_primary)                       \
  X(cuDevicePrimaryCtxRelease, release_primary)                     \
  X(cuDevicePrimaryCtxRelease_v2, release_primary)                  \
  X(cuDevicePrimaryCtxReset, reset_primary)                         \
  X(cuDevicePrimaryCtxReset_v2, reset_primary)                      \
  X(cuCtxCreate_v2, create_context)                                 \
  X(cuCtxCreate_v3, create_context)                                 \
  X(cuCtxCreate_v4, create_context)                                 \
  X(cuCtxAttach, attach_context)                                    \
  X(cuCtxDetach, detach_context)                                    \
  X(cuCtxEnablePeerAccess, enable_peer_access)
// clang-format on

#define GPUHEAP_HOOKED_CALLS(X) GPUHEAP_WATCHED_CALLS(X) GPUHEAP_SERVED_CALLS(X)
