#include "check/cuda/cupti.hpp"

#include <dlfcn.h>

#include "base/calling_thread.hpp"
#include "base/error.hpp"
#include "base/threads.hpp"
#include "check/cuda/call.hpp"
#include "driver/cuda/api.hpp"

namespace gpuheap {
namespace {

// The start of CUpti_CallbackData, and the number of CUPTI_CB_DOMAIN_DRIVER_API.
struct CallbackData {
  int is_exit;
  const char* function_name;
  const void* arguments;
  const CUresult* result;
  const char* symbol;
};
constexpr int kDriverCalls = 1;
constexpr std::uint32_t kMostCalls = 4096;

struct KnownCall {
  CallDecoder decode = nullptr;  // Null for a call that is of no interest.
  bool per_thread = false;
};

void* library = nullptr;
void* subscriber = nullptr;
std::array<KnownCall, kMostCalls> calls;  // By CUPTI's number for each.

template <class... Arguments>
int cupti(const char* function, Arguments... arguments) {
  const auto call = reinterpret_cast<int (*)(Arguments...)>(dlsym(library, function));
  if (call == nullptr) throw Error(std::string("CUPTI lacks ") + function + ".");
  return call(arguments...);
}

void require(int result, const char* function) {
  if (result == 0) return;
  const char* name = nullptr;  // A CUPTI that could not begin does not name its errors either.
  cupti("cuptiGetResultString", result, &name);
  throw Error(std::string(function) + " failed with " +
              (name != nullptr ? name : "error " + std::to_string(result)) + ".");
}

void on_call(void* /*user*/, int domain, std::uint32_t number, const CallbackData* data) {
  WorkObserver* observer = work_observer(DriverKind::Cuda);
  if (observer == nullptr || domain != kDriverCalls || number >= kMostCalls) return;
  const KnownCall& known = calls[number];
  if (known.decode == nullptr) return;
  const Unwatched own_calls;
  const NoCancelling runs_to_its_end;
  const bool over = data->is_exit != 0;
  const CUresult result = over ? *data->result : CUDA_SUCCESS;
  ignoring_errors([&] {
    known.decode({*observer, data->arguments, data->symbol, known.per_thread, over,
                  over && result == CUDA_SUCCESS});
  });
  if (!is_context_lost(result)) return;
  try {
    throw_cuda_error(result, data->function_name);
  } catch (const Error& error) {
    observer->context_lost(error.what());
  }
}

KnownCall call_named(std::string_view name) {
  const bool per_thread = name.ends_with("_ptsz") || name.ends_with("_ptds");
  if (per_thread) name.remove_suffix(std::string_view("_ptsz").size());
  if (name.starts_with("cuGraph") && name.find("NodeSetParams") != std::string_view::npos) {
    return {decode_graph_edit};
  }
  for (const CallTable* table : {&kWorkCalls, &kOrderCalls}) {
    for (const auto& [known, decode] : *table) {
      if (known == name) return {decode, per_thread};
    }
  }
  return {};
}

// CUPTI 13 names nothing before it has begun, and a number that is retired may have no name.
void number_the_calls() {
  static bool done = false;
  if (done) return;
  for (std::uint32_t number = 0; number < kMostCalls; ++number) {
    const char* name = nullptr;
    if (cupti("cuptiGetCallbackName", kDriverCalls, number, &name) != 0 || name == nullptr)
      continue;
    calls[number] = call_named(name);
    done |= std::string_view(name) == "cuLaunchKernel";
  }
  // A checker that heard nothing would take every stream for idle, and poison blocks still in use.
  if (!done) throw Error("CUPTI does not name the driver's calls.");
}

}  // namespace

void watch_cuda_calls(void* cupti_library) {
  if (subscriber != nullptr) return;
  if (!can_describe_kernels()) throw Error("The NVIDIA driver is older than CUDA 12.4.");
  library = cupti_library;
  void* ours = nullptr;
  require(cupti("cuptiSubscribe", &ours, &on_call, nullptr), "cuptiSubscribe");
  Rollback unsubscribe([&] { cupti("cuptiUnsubscribe", ours); });
  number_the_calls();
  // Callbacks are enabled singly, since the whole domain would slow every call of a library.
  for (std::uint32_t number = 0; number < kMostCalls; ++number) {
    if (calls[number].decode == nullptr) continue;
    require(cupti("cuptiEnableCallback", 1U, ours, kDriverCalls, number), "cuptiEnableCallback");
  }
  unsubscribe.dismiss();
  subscriber = ours;
  forget_kernels();
}

void stop_watching_cuda_calls() {
  if (subscriber == nullptr) return;
  // It fails if another tool has shut CUPTI down, and there is then nothing left to stop.
  cupti("cuptiUnsubscribe", std::exchange(subscriber, nullptr));
}

}  // namespace gpuheap
