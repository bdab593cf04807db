// Decodes the calls that queue work: launches, copies and fills.

#include <cstring>
#include <utility>

#include "check/cuda/call.hpp"
#include "check/per_thread.hpp"
#include "driver/cuda/api.hpp"

namespace gpuheap {
namespace {

using Call = const CudaCall&;
using Kind = Work::Kind;

// The work that a thread is queuing, from the start of its call to the end.
class PendingWork {
 public:
  // `describe` runs at the start of the call only.
  template <class Describe>
  void tell(Call call, StreamHandle stream, Describe describe) {
    if (call.over) return finish(call);
    has_begun_ = false;
    words.clear();
    devices_joined.clear();
    work_ = {.queue = call.queue(stream)};
    work_.capture = capture_on(work_.queue);
    describe(work_);
    work_.words = words;
    has_begun_ = true;
    for (Driver* device : devices_joined) order(call, {device, kEveryStream}, work_.queue);
    call.observer.before(work_);
  }

  std::vector<Word> words;
  std::vector<Driver*>
      devices_joined;  // The work follows all theirs so far, and precedes the rest.

 private:
  void order(Call call, Queue earlier, Queue later) const {
    call.observer.recorded(address_of(this), earlier);
    call.observer.waits_for(address_of(this), later);
  }

  void finish(Call call) {
    // CUPTI may have been subscribed to in the middle of the call.
    if (!std::exchange(has_begun_, false)) return;
    // The program gets back every argument that the observer has replaced by a trap.
    for (const Word& word : words) {
      if (std::memcmp(word.place, &word.value, sizeof word.value) == 0) continue;
      std::memcpy(word.place, &word.value, sizeof word.value);
    }
    call.observer.after(work_, call.succeeded);
    for (Driver* device : devices_joined) order(call, work_.queue, {device, kEveryStream});
  }

  Work work_;
  bool has_begun_ = false;
};
const PerThread<PendingWork> pending;

// Launches.

void launch(Call call, Address handle, Grid grid, StreamHandle stream, void** arguments,
            void** extra) {
  pending->tell(call, stream, [&](Work& work) {
    read_launch(handle, call.symbol, grid, arguments, extra, work, pending->words);
  });
}

// The grid, the block and the size of shared memory are seven integers, which take four places.
template <bool kHasExtra>
void launch_plainly(Call call) {
  launch(call, call.argument(0), call.argument<Grid>(1), call.argument(5), call.argument<void**>(6),
         kHasExtra ? call.argument<void**>(7) : nullptr);
}

void launch_with_configuration(Call call) {
  const auto* configuration = call.argument<const CUlaunchConfig*>(0);
  if (configuration == nullptr) return;
  launch(call, call.argument(1), {configuration->gridDimX, configuration->gridDimY},
         address_of(configuration->hStream), call.argument<void**>(2), call.argument<void**>(3));
  if (!call.succeeded) return;
  // A launch can record an event. These are newer than the oldest cuda.h that gpuheap builds with.
  constexpr int kProgrammaticEvent = 7;
  constexpr int kCompletionEvent = 12;
  for (const CUlaunchAttribute& each : std::span(configuration->attrs, configuration->numAttrs)) {
    const int id = each.id;
    if (id != kProgrammaticEvent && id != kCompletionEvent) continue;
    const Queue queue = call.queue(address_of(configuration->hStream));
    if (capture_on(queue) != kNoCapture) return;
    call.observer.recorded(address_of(each.value.programmaticEvent.event), queue);
  }
}

// Each launch of a graph follows the one before it, on whichever stream that was.
void launch_graph(Call call) {
  const Address graph = call.argument(0);
  const Queue queue = call.queue(call.argument(1));
  const bool runs = capture_on(queue) == kNoCapture;
  if (runs && !call.over) call.observer.waits_for(graph, queue);
  pending->tell(call, call.argument(1), [&](Work& work) {
    work.kind = Kind::Graph;
    work.graph = graph;
  });
  if (runs && call.succeeded) call.observer.recorded(graph, queue);
}

// After an unload, a handle may name another kernel.
void unload_kernels(Call /*call*/) { forget_kernels(); }

// Copies and fills. A call that takes a stream has it last.

constexpr std::size_t kNoStream = 0;

template <std::size_t kStream>
StreamHandle stream_of(Call call) {
  return kStream == kNoStream ? kDefaultStream : call.argument(kStream);
}

// With one address space, any of the calls can copy in any direction.
void describe_copy(Work& work, bool has_stream) {
  using enum KnownMemory::Kind;
  const KnownMemory target = work.queue.device->memory().identify(work.to.address);
  const KnownMemory source = work.queue.device->memory().identify(work.from.address);
  const KnownMemory::Kind to = target.kind;
  const KnownMemory::Kind from = source.kind;
  const auto on_host = [](KnownMemory::Kind kind) { return kind == Unknown || kind == Pinned; };
  work.kind = Kind::Copy;
  // CUDA's guide promises this order for a copy between two devices that names no stream.
  if (!has_stream && to == OnDevice && from == OnDevice && target.device != source.device) {
    pending->devices_joined = {&open_driver(DriverKind::Cuda, target.device),
                               &open_driver(DriverKind::Cuda, source.device), work.queue.device};
  }
  // A copy within the host is done when its call returns, in either form.
  const bool is_within_host = on_host(to) && on_host(from) && work.to.size() > 0;
  work.seems_to_wait = has_stream ? is_within_host : on_host(to) || on_host(from);
  if (on_host(to) == on_host(from)) return;
  work.kind = on_host(to) ? Kind::Download : Kind::Upload;
  const bool pageable = (on_host(to) ? to : from) == Unknown;
  work.pageable = pageable && has_stream;
  work.pinned = !pageable;
  if (work.kind == Kind::Download) {
    work.waits = pageable || !has_stream;
  } else {
    // A small upload of pageable memory is staged and returns at once, even in its blocking form.
    work.waits = !has_stream && (!pageable || work.to.size() > kLargestInlineUpload);
  }
}

template <std::size_t kFrom, std::size_t kCount, std::size_t kStream>
void copy_bytes(Call call) {
  pending->tell(call, stream_of<kStream>(call), [&](Work& work) {
    work.to = {call.argument(0), call.argument(kCount)};
    work.from = {call.argument(kFrom), call.argument(kCount)};
    describe_copy(work, kStream != kNoStream);
  });
}

// A box counts as rows if its slices follow each other as its rows do. Else it stays unknown work.
template <class Copy, std::size_t kStream>
void copy_rows(Call call) {
  pending->tell(call, stream_of<kStream>(call), [&](Work& work) {
    const auto* copy = call.argument<const Copy*>(0);
    if (copy == nullptr) return;
    const bool to_array = copy->dstMemoryType == CU_MEMORYTYPE_ARRAY;
    const bool from_array = copy->srcMemoryType == CU_MEMORYTYPE_ARRAY;
    std::size_t height = copy->Height;
    std::size_t first_row_to = copy->dstY;
    std::size_t first_row_from = copy->srcY;
    if constexpr (requires { copy->Depth; }) {
      const bool has_gaps =
          (!to_array && copy->dstHeight != height) || (!from_array && copy->srcHeight != height);
      work.seems_to_wait = kStream == kNoStream;
      if (copy->Depth > 1 && has_gaps) return;
      height *= copy->Depth;
      first_row_to += copy->dstZ * copy->dstHeight;
      first_row_from += copy->srcZ * copy->srcHeight;
    }
    const auto rows = [&](CUmemorytype type, const void* host, Address device, std::size_t column,
                          std::size_t row, std::size_t pitch) {
      if (type == CU_MEMORYTYPE_ARRAY) return Rows{};
      const Address base = type == CU_MEMORYTYPE_HOST ? address_of(host) : device;
      return Rows{base + (row * pitch) + column, copy->WidthInBytes, height, pitch};
    };
    work.to = rows(copy->dstMemoryType, copy->dstHost, copy->dstDevice, copy->dstXInBytes,
                   first_row_to, copy->dstPitch);
    work.from = rows(copy->srcMemoryType, copy->srcHost, copy->srcDevice, copy->srcXInBytes,
                     first_row_from, copy->srcPitch);
    work.kind = Kind::Copy;
    work.seems_to_wait = kStream == kNoStream && (to_array || from_array);
    if (!to_array && !from_array) describe_copy(work, kStream != kNoStream);
  });
}

// The blocking form returns at once, unless it fills host memory.
void describe_fill(Work& work, Rows to, bool has_stream) {
  work.kind = Kind::Fill;
  work.to = to;
  work.seems_to_wait = !has_stream && work.queue.device->memory().identify(to.address).kind ==
                                          KnownMemory::Kind::Pinned;
}

template <std::size_t kElement, std::size_t kStream>
void fill_bytes(Call call) {
  pending->tell(call, stream_of<kStream>(call), [&](Work& work) {
    describe_fill(work, {call.argument(0), call.argument(2) * kElement}, kStream != kNoStream);
  });
}

template <std::size_t kElement, std::size_t kStream>
void fill_rows(Call call) {
  pending->tell(call, stream_of<kStream>(call), [&](Work& work) {
    describe_fill(
        work, {call.argument(0), call.argument(3) * kElement, call.argument(4), call.argument(1)},
        kStream != kNoStream);
  });
}

// The blocks of such a call are not looked for, but its stream has work that a fence must cover.
template <std::size_t kStream>
void unknown_work(Call call) {
  pending->tell(call, stream_of<kStream>(call),
                [](Work& work) { work.seems_to_wait = kStream == kNoStream; });
}

// These calls take their stream first.
void access_word(Call call) {
  pending->tell(call, call.argument(0), [](Work& work) { work.kind = Kind::Flag; });
}

template <std::size_t kBytes>
void store_word(Call call) {
  access_word(call);
  tell_host(call, {Signal::Kind::Flag, {call.argument(1), call.argument(1) + kBytes}});
}

void await_word(Call call) {
  access_word(call);
  if (!call.over) {
    const Queue queue = call.queue(call.argument(0));
    call.observer.has_hidden_order(capture_on(queue) == kNoCapture ? queue
                                                                   : call.queue(kEveryStream));
  }
}

}  // namespace

const CallTable kWorkCalls{
    {"cuLaunchKernel", launch_plainly<true>},
    {"cuLaunchCooperativeKernel", launch_plainly<false>},
    {"cuLaunchKernelEx", launch_with_configuration},
    {"cuGraphLaunch", launch_graph},
    {"cuModuleUnload", unload_kernels},
    {"cuLibraryUnload", unload_kernels},
    {"cuCtxDestroy_v2", unload_kernels},
    {"cuMemcpy", copy_bytes<1, 2, kNoStream>},
    {"cuMemcpyHtoD_v2", copy_bytes<1, 2, kNoStream>},
    {"cuMemcpyDtoH_v2", copy_bytes<1, 2, kNoStream>},
    {"cuMemcpyDtoD_v2", copy_bytes<1, 2, kNoStream>},
    {"cuMemcpyPeer", copy_bytes<2, 4, kNoStream>},
    {"cuMemcpyAsync", copy_bytes<1, 2, 3>},
    {"cuMemcpyHtoDAsync_v2", copy_bytes<1, 2, 3>},
    {"cuMemcpyDtoHAsync_v2", copy_bytes<1, 2, 3>},
    {"cuMemcpyDtoDAsync_v2", copy_bytes<1, 2, 3>},
    {"cuMemcpyPeerAsync", copy_bytes<2, 4, 5>},
    {"cuMemcpy2D_v2", copy_rows<CUDA_MEMCPY2D, kNoStream>},
    {"cuMemcpy2DUnaligned_v2", copy_rows<CUDA_MEMCPY2D, kNoStream>},
    {"cuMemcpy2DAsync_v2", copy_rows<CUDA_MEMCPY2D, 1>},
    {"cuMemsetD8_v2", fill_bytes<1, kNoStream>},
    {"cuMemsetD16_v2", fill_bytes<2, kNoStream>},
    {"cuMemsetD32_v2", fill_bytes<4, kNoStream>},
    {"cuMemsetD8Async", fill_bytes<1, 3>},
    {"cuMemsetD16Async", fill_bytes<2, 3>},
    {"cuMemsetD32Async", fill_bytes<4, 3>},
    {"cuMemsetD2D8_v2", fill_rows<1, kNoStream>},
    {"cuMemsetD2D16_v2", fill_rows<2, kNoStream>},
    {"cuMemsetD2D32_v2", fill_rows<4, kNoStream>},
    {"cuMemsetD2D8Async", fill_rows<1, 5>},
    {"cuMemsetD2D16Async", fill_rows<2, 5>},
    {"cuMemsetD2D32Async", fill_rows<4, 5>},
    {"cuMemcpy3D_v2", copy_rows<CUDA_MEMCPY3D, kNoStream>},
    {"cuMemcpy3DPeer", copy_rows<CUDA_MEMCPY3D_PEER, kNoStream>},
    {"cuMemcpy3DAsync_v2", copy_rows<CUDA_MEMCPY3D, 1>},
    {"cuMemcpy3DPeerAsync", copy_rows<CUDA_MEMCPY3D_PEER, 1>},
    {"cuMemcpyAtoH_v2", unknown_work<kNoStream>},
    {"cuMemcpyHtoA_v2", unknown_work<kNoStream>},
    {"cuMemcpyAtoHAsync_v2", unknown_work<4>},
    {"cuMemcpyHtoAAsync_v2", unknown_work<4>},
    {"cuMemcpyAtoD_v2", unknown_work<kNoStream>},
    {"cuMemcpyDtoA_v2", unknown_work<kNoStream>},
    {"cuMemcpyBatchAsync", unknown_work<8>},
    {"cuMemcpyBatchAsync_v2", unknown_work<7>},
    {"cuMemcpy3DBatchAsync", unknown_work<4>},
    {"cuMemcpy3DBatchAsync_v2", unknown_work<3>},
    {"cuMemcpyWithAttributesAsync", unknown_work<4>},
    {"cuMemcpy3DWithAttributesAsync", unknown_work<2>},
    {"cuMemBatchDecompressAsync", unknown_work<4>},
    {"cuStreamWriteValue32_v2", store_word<4>},
    {"cuStreamWriteValue64_v2", store_word<8>},
    {"cuStreamWaitValue32_v2", await_word},
    {"cuStreamWaitValue64_v2", await_word},
    {"cuStreamBatchMemOp_v2", await_word},
};

}  // namespace gpuheap
