"""gpuheap beside its peers. See docs/reference/benchmarks.md."""
