#pragma once

#include <functional>
#include <vector>

namespace gpuheap {

class Heap;

// Asked to free what it can when `heap` is about to refuse `nbytes`. It runs in the allocating
// thread with no lock held, and may call the heap.
using PressureCallback = std::function<void(Heap& heap, std::size_t nbytes)>;

// For every heap, for the life of the process. The latest is asked first.
void add_pressure_callback(PressureCallback callback);
std::vector<PressureCallback> pressure_callbacks();

// An allocation that fails inside a callback does not start the callbacks again.
void run_pressure_callback(const PressureCallback& callback, Heap& heap, std::size_t nbytes);

}  // namespace gpuheap
