#pragma once

// CUPTI, and the way of every call through it. `entry_points.cpp`, which the package writes from
// CUPTI's headers, has the calls themselves.

#include <atomic>

#include "copies.hpp"
#include "for_programs.hpp"
#include "graphs.hpp"
#include "kernels.hpp"
#include "nested_graphs.hpp"

namespace simulated {

extern const char* const kCallNames[CUPTI_DRIVER_TRACE_CBID_SIZE];

inline std::atomic<CUpti_CallbackFunc> subscriber;
inline void* subscribers_data;
inline std::atomic<bool> enabled[CUPTI_DRIVER_TRACE_CBID_SIZE];

inline void call_back(CUpti_CallbackId id, CUpti_ApiCallbackSite site, const void* parameters,
                      CUresult* result) {
  const CUpti_CallbackFunc callback = subscriber;
  if (callback == nullptr || !enabled[id]) return;
  const CUpti_CallbackData data{.callbackSite = site,
                                .functionName = kCallNames[id],
                                .functionParams = parameters,
                                .functionReturnValue = result};
  callback(subscribers_data, CUPTI_CB_DOMAIN_DRIVER_API, id, &data);
}

inline CUresult call(CUpti_CallbackId id, const void* shown, bool per_thread,
                     const void* parameters, void (*answer_to)(const void* parameters)) {
  CUresult result = CUDA_SUCCESS;
  call_back(id, CUPTI_API_ENTER, shown, nullptr);
  try {
    require(!is_a_stream, CUDA_ERROR_NOT_PERMITTED);
    const std::lock_guard guard(mutex);
    null_is_per_thread = per_thread;
    answer_to(parameters);
  } catch (CUresult error) {
    result = error;
  }
  call_back(id, CUPTI_API_EXIT, shown, &result);
  return result;
}

// A call's form for per-thread streams has a struct of its own, which is the one that is `shown`.
template <class Shown, class Parameters>
CUresult call(CUpti_CallbackId id, const Shown& shown, const Parameters& parameters) {
  return call(id, &shown, !std::is_same_v<Shown, Parameters>, &parameters,
              [](const void* own) { answer(*static_cast<const Parameters*>(own)); });
}

}  // namespace simulated

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc callback,
                           void* data) {
  if (simulated::subscriber != nullptr) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  simulated::subscribers_data = data;
  simulated::subscriber = callback;
  *handle = reinterpret_cast<CUpti_SubscriberHandle>(callback);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
  auto callback = reinterpret_cast<CUpti_CallbackFunc>(handle);
  if (callback != simulated::subscriber) return CUPTI_ERROR_INVALID_PARAMETER;
  for (auto& each : simulated::enabled) each = false;
  simulated::subscriber = nullptr;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char** name) {
  // CUPTI 13 has no names until it has begun, and nothing promises one for every number.
  if (simulated::subscriber == nullptr) return CUPTI_ERROR_UNKNOWN;
  if (domain != CUPTI_CB_DOMAIN_DRIVER_API || id >= CUPTI_DRIVER_TRACE_CBID_SIZE ||
      simulated::kCallNames[id] == nullptr) {
    return CUPTI_ERROR_INVALID_PARAMETER;
  }
  *name = simulated::kCallNames[id];
  return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(uint32_t enable, CUpti_SubscriberHandle handle,
                                CUpti_CallbackDomain domain, CUpti_CallbackId id) {
  if (reinterpret_cast<CUpti_CallbackFunc>(handle) != simulated::subscriber ||
      domain != CUPTI_CB_DOMAIN_DRIVER_API || id >= CUPTI_DRIVER_TRACE_CBID_SIZE) {
    return CUPTI_ERROR_INVALID_PARAMETER;
  }
  simulated::enabled[id] = enable != 0;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetResultString(CUptiResult result, const char** name) {
  if (result != CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED) {
    return CUPTI_ERROR_INVALID_PARAMETER;
  }
  *name = "CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED";
  return CUPTI_SUCCESS;
}
