// Tells the checker who makes each stream. CUPTI would come too late, since a program may set up
// its libraries before its first allocation.

#include "check/session.hpp"
#include "frontends/shim/hooks.hpp"
#include "record/calling_library.hpp"

namespace gpuheap::shim {

CUresult create_stream(const Original& original, CUstream* stream, Word flags, Word priority) {
  const CUresult result = original(stream, flags, priority);
  if (result != CUDA_SUCCESS) return result;
  ignoring_errors([&] {
    check::start_if_asked();
    if (WorkObserver* observer = work_observer(DriverKind::Cuda)) {
      observer->stream_made(address_of(*stream), calling_library() != nullptr);
    }
  });
  return result;
}

}  // namespace gpuheap::shim
