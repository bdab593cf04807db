#include "gpuheap/gpuheap.h"

#include "base/error.hpp"
#include "check/session.hpp"
#include "driver/choice.hpp"
#include "record/events.hpp"
#include "transfer/pointers.hpp"
#include "transfer/transfers.hpp"

namespace {

using namespace gpuheap;  // NOLINT(google-build-using-namespace)

// Not a string, whose destructor would have run by the time a thread's last frees come.
thread_local std::array<char, 1024> last_error{};

gpuheapResult fail(gpuheapResult result, const std::exception& error) {
  std::snprintf(last_error.data(), last_error.size(), "%s", error.what());
  return result;
}

template <class Call>
gpuheapResult guarded(Call call) {
  try {
    call();
    return GPUHEAP_SUCCESS;
  } catch (const InvalidArgument& error) {
    return fail(GPUHEAP_ERROR_INVALID_ARGUMENT, error);
  } catch (const OutOfMemory& error) {
    return fail(GPUHEAP_ERROR_OUT_OF_MEMORY, error);
  } catch (const std::bad_alloc& error) {
    return fail(GPUHEAP_ERROR_OUT_OF_MEMORY, error);
  } catch (const std::exception& error) {
    return fail(GPUHEAP_ERROR_FAILED, error);
  }
}

void require(bool given, const char* argument) {
  if (!given) throw InvalidArgument(std::string("The argument `") + argument + "` is null.");
}

StreamHandle handle_of(gpuheapStream stream, const gpuheapMemoryData* data) {
  return resolve_default(address_of(stream), data != nullptr && data->perThreadStream != 0);
}

gpuheapResult allocate(void** ptr, size_t size, const StreamRef& stream) {
  return guarded([&] {
    require(ptr != nullptr, "ptr");
    *ptr = nullptr;
    check::start_if_asked();
    *ptr = pointer_to(allocate_pointer(current_device(default_driver()), size, stream));
  });
}

gpuheapEvent describe(const Event& event) {
  static_assert(static_cast<Event::Kind>(GPUHEAP_EVENT_FREE_PINNED) == Event::Kind::FreePinned &&
                static_cast<Event::Direction>(GPUHEAP_ON_DEVICE) == Event::Direction::OnDevice);
  return {.kind = static_cast<gpuheapEventKind>(event.kind),
          .direction = static_cast<gpuheapDirection>(event.direction),
          .ptr = pointer_to(event.address),
          .otherEnd = pointer_to(event.other_end),
          .nbytes = event.nbytes,
          .stream = static_cast<gpuheapStream>(pointer_to(event.stream)),
          .library = event.library,
          .device = event.device};
}

}  // namespace

gpuheapResult gpuheapAllocEx(void** ptr, size_t size, const gpuheapMemoryData* /*data*/) {
  return allocate(ptr, size, kAnyStream);
}

gpuheapResult gpuheapFreeEx(void* ptr, const gpuheapMemoryData* /*data*/) {
  return guarded([&] { free_pointer(address_of(ptr), kAnyStream); });
}

gpuheapResult gpuheapMemcpyDeviceToHostEx(void* dst, const void* src, size_t count,
                                          gpuheapStream stream, const gpuheapMemoryData* data) {
  if (count == 0) return GPUHEAP_SUCCESS;
  return guarded([&] {
    require(dst != nullptr, "dst");
    const Address from = address_of(src);
    download(address_of(dst), {device_of(from, count), {from, count}}, handle_of(stream, data));
  });
}

gpuheapResult gpuheapMemcpyHostToDeviceAsyncEx(void* dst, const void* src, size_t count,
                                               gpuheapStream stream,
                                               const gpuheapMemoryData* data) {
  if (count == 0) return GPUHEAP_SUCCESS;
  return guarded([&] {
    require(src != nullptr, "src");
    const Address to = address_of(dst);
    upload({device_of(to, count), {to, count}}, address_of(src), handle_of(stream, data));
  });
}

gpuheapResult gpuheapMemsetEx(void* ptr, int value, size_t count, gpuheapStream stream,
                              const gpuheapMemoryData* data) {
  if (count == 0) return GPUHEAP_SUCCESS;
  return guarded([&] {
    const Address at = address_of(ptr);
    fill({device_of(at, count), {at, count}}, static_cast<std::uint8_t>(value),
         handle_of(stream, data));
  });
}

gpuheapResult gpuheapAlloc(void** ptr, size_t size) { return gpuheapAllocEx(ptr, size, nullptr); }

gpuheapResult gpuheapFree(void* ptr) { return gpuheapFreeEx(ptr, nullptr); }

gpuheapResult gpuheapMemcpyDeviceToHost(void* dst, const void* src, size_t count,
                                        gpuheapStream stream) {
  return gpuheapMemcpyDeviceToHostEx(dst, src, count, stream, nullptr);
}

gpuheapResult gpuheapMemcpyHostToDeviceAsync(void* dst, const void* src, size_t count,
                                             gpuheapStream stream) {
  return gpuheapMemcpyHostToDeviceAsyncEx(dst, src, count, stream, nullptr);
}

gpuheapResult gpuheapMemset(void* ptr, int value, size_t count, gpuheapStream stream) {
  return gpuheapMemsetEx(ptr, value, count, stream, nullptr);
}

gpuheapResult gpuheapAllocAsync(void** ptr, size_t size, gpuheapStream stream) {
  return allocate(ptr, size, {address_of(stream)});
}

gpuheapResult gpuheapFreeAsync(void* ptr, gpuheapStream stream) {
  return guarded([&] { free_pointer(address_of(ptr), {address_of(stream)}); });
}

const char* gpuheapGetErrorString(gpuheapResult result) {
  switch (result) {
    case GPUHEAP_SUCCESS:
      return "no error";
    case GPUHEAP_ERROR_INVALID_ARGUMENT:
      return "invalid argument";
    case GPUHEAP_ERROR_OUT_OF_MEMORY:
      return "out of memory";
    case GPUHEAP_ERROR_FAILED:
      return "the call failed";
  }
  return "unknown result";
}

const char* gpuheapGetLastError() { return last_error.data(); }

gpuheapResult gpuheapSubscribe(gpuheapSubscription* subscription, gpuheapCallback callback,
                               void* userData) {
  return guarded([&] {
    require(subscription != nullptr, "subscription");
    require(callback != nullptr, "callback");
    *subscription = subscribe([callback, userData](const Event& event) {
      const gpuheapEvent described = describe(event);
      callback(&described, userData);
    });
  });
}

gpuheapResult gpuheapUnsubscribe(gpuheapSubscription subscription) {
  return guarded([&] {
    if (unsubscribe(subscription, RunningCalls::Await)) return;
    throw InvalidArgument("There is no subscription " + std::to_string(subscription) + ".");
  });
}
