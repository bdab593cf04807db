#include "check/cuda/cupti.hpp"

#include <dlfcn.h>

#include "base/calling_thread.hpp"
#include "base/error.hpp"
#include "check/cuda/cuda_calls.hpp"
#include "check/cuda/cuda_inquiries.hpp"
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

void* library = nullptr;
void* subscriber = nullptr;
std::array<WatchedCall, kMostCalls> calls;  // By CUPTI's number for each.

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
  const WatchedCall& watched = calls[number];
  if (watched.tell == nullptr) return;
  const Unwatched own_calls;
  const bool over = data->is_exit != 0;
  const CUresult result = over ? *data->result : CUDA_SUCCESS;
  ignoring_errors([&] {
    watched.tell({*observer, data->arguments, data->symbol, watched.per_thread, over,
                  over && result == CUDA_SUCCESS});
  });
  if (!is_context_lost(result)) return;
  try {
    throw_cuda_error(result, data->function_name);
  } catch (const Error& error) {
    observer->context_lost(error.what());
  }
}

// CUPTI 13 names nothing before it has begun, and a number that is retired may have no name.
void number_the_calls() {
  static bool done = false;
  if (done) return;
  for (std::uint32_t number = 0; number < kMostCalls; ++number) {
    const char* name = nullptr;
    if (cupti("cuptiGetCallbackName", kDriverCalls, number, &name) != 0 || name == nullptr)
      continue;
    calls[number] = watched_call_named(name);
    done |= std::string_view(name) == "cuLaunchKernel";
  }
  // A watch that hears nothing would take every stream for idle, and poison blocks still in use.
  if (!done) throw Error("CUPTI does not name the driver's calls.");
}

}  // namespace

void watch_cuda_calls(const std::string& cupti_path) {
  if (subscriber != nullptr) return;
  if (!can_describe_kernels()) throw Error("The NVIDIA driver is older than CUDA 12.4.");
  if (library == nullptr) library = dlopen(cupti_path.c_str(), RTLD_NOW);
  if (library == nullptr) throw Error(std::string("CUPTI cannot be loaded (") + dlerror() + ").");
  const Waiting waiting;  // CUPTI may wait for streams or callbacks, and those for the GIL.
  void* ours = nullptr;
  require(cupti("cuptiSubscribe", &ours, &on_call, nullptr), "cuptiSubscribe");
  Rollback unsubscribe([&] { cupti("cuptiUnsubscribe", ours); });
  number_the_calls();
  // Single callbacks, since the whole domain would slow every call that a library makes.
  for (std::uint32_t number = 0; number < kMostCalls; ++number) {
    if (calls[number].tell == nullptr) continue;
    require(cupti("cuptiEnableCallback", 1U, ours, kDriverCalls, number), "cuptiEnableCallback");
  }
  unsubscribe.dismiss();
  subscriber = ours;
  forget_kernels();
}

void stop_watching_cuda_calls() {
  if (subscriber == nullptr) return;
  const Waiting waiting;
  // It fails if another tool has shut CUPTI down, and there is then nothing left to stop.
  cupti("cuptiUnsubscribe", std::exchange(subscriber, nullptr));
}

}  // namespace gpuheap
