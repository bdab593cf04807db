"""A request that no hole fits, served from the holes all the same. It needs no GPU."""

import gpuheap

heap = gpuheap.heap()

blocks = [heap.alloc("32MiB") for _ in range(30)]
print("Thirty blocks of 32 MiB:  ", heap)

del blocks[::2]
print("Every other one freed:    ", heap)

large = heap.alloc("400MiB")
print("One more block of 400 MiB:", heap)
