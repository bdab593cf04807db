"""Random programs that must give the same results with gpuheap as on the libraries' allocators."""
