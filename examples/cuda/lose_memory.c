/* Loses 16 MiB in each step. It knows nothing of gpuheap, and calls only CUDA's driver. */

#include <cuda.h>
#include <stdio.h>

int main(void) {
  const size_t nbytes = 16 << 20;
  CUcontext context = NULL;
  cuInit(0);
  cuDevicePrimaryCtxRetain(&context, 0);
  cuCtxSetCurrent(context);
  for (int step = 0; step < 10; ++step) {
    CUdeviceptr scratch = 0;
    if (cuMemAlloc(&scratch, nbytes) != CUDA_SUCCESS) {
      printf("No memory is left in step %d.\n", step);
      return 1;
    }
    cuMemsetD8(scratch, 0, nbytes);
  }
  return 0;
}
