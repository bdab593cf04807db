// CUPTI includes this for CUDA's runtime, which is not simulated. The real one needs nvcc's wheel.
