// Usage: tests MODE [doctest's options]. The modes:
//   native     PyTorch's own allocator, without the bridge
//   observe    the bridge passes every request on, and only counts
//   heap       tensors come from the heap
//   no-stitch  they come from a heap of plain segments
//   late       they come from the heap, which is installed after the first tensor

#define DOCTEST_CONFIG_IMPLEMENT
#include "support.hpp"

namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*answer)(DeviceIndex));  // libtorch_cuda.so calls it as it loads.
}

namespace {

void install_bridge() {
  bridge = dlopen("bridge.so", RTLD_LAZY);
  TORCH_CHECK(bridge != nullptr, dlerror());
  const auto install = bridge_function<const char*(bool, bool)>("gpuheap_bridge_install");
  const char* failure = install(/*observing=*/!on_heap, /*pinned_too=*/on_heap);
  TORCH_CHECK(failure == nullptr, failure);
}

void start_cuda() {
  caching::init(c10::cuda::device_count_ensure_non_zero());
  synchronize();
}

// A program may call `gpuheap.install()` when it already has tensors.
void install_bridge_late() {
  start_cuda();
  const DataPtr early = filled(3 * MiB, 1);
  allocate(40 * MiB).clear();
  install_bridge();
  const DataPtr late = filled(MiB, 2);
  TORCH_CHECK(native_blocks() == 1 && allocated_bytes() == 4 * MiB);
  TORCH_CHECK(stats().allocated_bytes[0].peak == 43 * MiB);
  TORCH_CHECK(holds(early.get(), 3 * MiB, 1));
}

}  // namespace

int main(int count, char** arguments) {
  const std::string mode = count > 1 ? arguments[1] : "";
  stitching = mode == "heap" || mode == "late";
  on_heap = stitching || mode == "no-stitch";
  TORCH_CHECK(on_heap || mode == "native" || mode == "observe", "Unknown mode '", mode, "'.");
  setenv("GPUHEAP_STITCH", mode == "no-stitch" ? "0" : "1", 1);

  c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex device) { return device == 0; });
  at::setHostAllocator(at::kCUDA, &native_host);
  native = caching::get();
  if (mode == "late") {
    install_bridge_late();
    caching::emptyCache();
  } else {
    if (mode != "native") install_bridge();
    start_cuda();
  }

  doctest::Context context(count, arguments);
  if (!on_heap) context.addFilter("test-suite-exclude", "heap");
  return context.run();
}
