/* NVIDIA's runtime wheel includes this header but does not ship it. To a host compiler, CUDA's
 * qualifiers mean nothing but alignment. */
#pragma once

#define __host__
#define __device__
#define __global__
#define __device_builtin__
#define __cudart_builtin__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
#define __forceinline__ inline
#define CUDARTAPI
#define CUDARTAPI_CDECL
