#include "frontends/shim/passing.hpp"

#include <cstring>

#include "base/lazy.hpp"
#include "base/threads.hpp"
#include "driver/cuda/api.hpp"
#include "frontends/shim/gpu.hpp"
#include "record/work_observer.hpp"
#include "spill/watching.hpp"

namespace gpuheap::shim {
namespace {

using AskParameter = CUresult (*)(void* kernel, std::size_t index, std::size_t* offset,
                                  std::size_t* size);

void add_words(const void* bytes, std::size_t size, std::vector<Address>& words) {
  const std::size_t before = words.size();
  words.resize(before + (size / sizeof(Address)));
  std::memcpy(words.data() + before, bytes, (words.size() - before) * sizeof(Address));
}

}  // namespace

void Work::tell_spilling(const gate::Naming& naming, const spill::Kernel& kernel) {
  const NoCancelling runs_to_its_end;
  ignoring_errors([&] {
    Gpu* gpu = Gpu::of(current_context());
    if (gpu == nullptr || gate::is_inside()) return;
    if (gpu->driver.captures().any_open()) {
      spill::note_captured(kernel, naming().value_or(std::vector<Address>{}));
    } else if (spill::is_watching()) {
      trial_ = spill::before_launch(gpu->driver, kernel, naming().value_or(std::vector<Address>{}));
    }
  });
}

void note_handle_of(Address any_address) {
  if (WorkObserver* observer = work_observer(DriverKind::Cuda)) observer->handle_made(any_address);
}

// A handle may be reused for another kernel at any time, so nothing is remembered of it.
gate::Named words_of_launch(CUfunction kernel, void** arguments, void** extra) {
  static constinit Lazy<std::array<void*, 2>> ways_to_ask;
  std::vector<Address> words;
  void* packed = nullptr;
  std::size_t packed_size = 0;
  for (; extra != nullptr && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) packed = extra[1];
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE) packed_size = *static_cast<std::size_t*>(extra[1]);
  }
  if (packed != nullptr) add_words(packed, packed_size, words);
  if (arguments == nullptr) return words;

  const Unwatched own_calls;
  for (void* way : ways_to_ask.get([] {
         return std::array{optional_cuda_call("cuKernelGetParamInfo"),
                           optional_cuda_call("cuFuncGetParamInfo")};
       })) {
    if (way == nullptr) return std::nullopt;
    const auto ask = reinterpret_cast<AskParameter>(way);
    std::size_t index = 0;
    for (std::size_t offset = 0, size = 0; ask(kernel, index, &offset, &size) == CUDA_SUCCESS;
         ++index) {
      add_words(arguments[index], size, words);
    }
    if (index > 0) break;
  }
  return words;
}

}  // namespace gpuheap::shim
