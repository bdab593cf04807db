#include "check/cuda/cuda_inquiries.hpp"

#include <unordered_map>

#include "base/lazy.hpp"
#include "base/spin_lock.hpp"
#include "driver/cuda/api.hpp"

namespace gpuheap {
namespace {

// Declared here, since the oldest cuda.h that gpuheap builds with may lack them.
using AskName = CUresult (*)(const char** name, void* handle);
using AskParameter = CUresult (*)(void* handle, std::size_t index, std::size_t* offset,
                                  std::size_t* size);

template <class Call>
Call look_up(const char* symbol) {
  return reinterpret_cast<Call>(optional_cuda_call(symbol));
}

struct Kernels {
  SpinLock lock;
  std::unordered_map<Address, std::shared_ptr<const KernelFacts>> known;
};

Kernels& kernels = *new Kernels;

// Most handles are a CUkernel, for which the calls on functions fail.
KernelFacts ask_driver(void* handle, const char* symbol) {
  const std::array ways{
      std::pair(look_up<AskName>("cuFuncGetName"), look_up<AskParameter>("cuFuncGetParamInfo")),
      std::pair(look_up<AskName>("cuKernelGetName"),
                look_up<AskParameter>("cuKernelGetParamInfo"))};
  KernelFacts facts;
  const char* name = nullptr;
  for (const auto& [ask_name, ask_parameter] : ways) {
    if (name == nullptr && ask_name(&name, handle) != CUDA_SUCCESS) name = nullptr;
    for (KernelFacts::Parameter next{}; ask_parameter(handle, facts.parameters.size(), &next.offset,
                                                      &next.size) == CUDA_SUCCESS;) {
      facts.parameters.push_back(next);
    }
    if (!facts.parameters.empty() && name != nullptr) break;
  }
  if (name == nullptr) name = symbol != nullptr ? symbol : "with no name";
  facts.name = lasting_name(name);
  return facts;
}

}  // namespace

bool joins_default_stream(Queue queue) {
  if (kind_of(*queue.device) != DriverKind::Cuda) return false;
  if (queue.stream <= kPerThreadStream) return true;
  using AskFlags = decltype(&cuStreamGetFlags);
  static constinit Lazy<AskFlags> call;
  const AskFlags ask = call.get([] { return look_up<AskFlags>("cuStreamGetFlags"); });
  unsigned flags = CU_STREAM_NON_BLOCKING;
  ask(native(queue.stream), &flags);
  return (flags & CU_STREAM_NON_BLOCKING) == 0;
}

bool can_describe_kernels() {
  return optional_cuda_call("cuFuncGetParamInfo") != nullptr &&
         optional_cuda_call("cuKernelGetParamInfo") != nullptr;
}

std::shared_ptr<const KernelFacts> describe_kernel(Address handle, const char* symbol) {
  {
    const std::lock_guard guard(kernels.lock);
    const auto found = kernels.known.find(handle);
    if (found != kernels.known.end()) return found->second;
  }
  auto facts = std::make_shared<const KernelFacts>(ask_driver(pointer_to(handle), symbol));
  const std::lock_guard guard(kernels.lock);
  return kernels.known[handle] = std::move(facts);
}

void forget_kernels() {
  const std::lock_guard guard(kernels.lock);
  kernels.known.clear();
}

}  // namespace gpuheap
