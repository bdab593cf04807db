// The beginnings and ends of contexts. A context takes with it the memory that was allocated under
// it, and the events and streams that the heap had there.

#include "frontends/shim/contexts.hpp"

#include <set>

#include "check/session.hpp"
#include "driver/context_changes.hpp"
#include "driver/fence_recorder.hpp"
#include "frontends/shim/allocations.hpp"
#include "frontends/shim/captures.hpp"
#include "frontends/shim/executables.hpp"
#include "frontends/shim/hooks.hpp"
#include "frontends/shim/ipc.hpp"
#include "frontends/shim/pinned.hpp"
#include "frontends/shim/room.hpp"
#include "frontends/shim/stand_in.hpp"
#include "heap/inspecting.hpp"
#include "heap/locked_heap.hpp"
#include "heap/reclaiming.hpp"
#include "record/work_observer.hpp"
#include "runtime/runtime.hpp"

namespace gpuheap::shim {
namespace {

std::mutex attaching;
auto& attached = *new std::multiset<CUcontext>;

// Orders the program's calls that begin and end a device's contexts. A pause does not take it, and
// may thus wait for a thread that is about to make such a call.
std::recursive_mutex& context_calls(int device) {
  static constinit std::array<std::recursive_mutex, 64> locks;
  return locks[static_cast<unsigned>(device) % locks.size()];
}

// This is no `CudaScope`, because the checker must take the wait for the program's own.
CUresult wait_for(CUcontext context) {
  const bool is_other = context != current_context();
  if (is_other) GPUHEAP_CUDA(cuCtxPushCurrent, context);
  const CUresult result = cuda().cuCtxSynchronize();
  if (is_other) cuda().cuCtxPopCurrent(&context);
  return result;
}

// The driver spins for an event, even if the program has asked it to sleep while it waits.
void wait_as_the_program_would(Fence& fence) {
  if (fence.passed()) return;
  unsigned flags = 0;
  cuda().cuCtxGetFlags(&flags);
  if ((flags & CU_CTX_SCHED_BLOCKING_SYNC) == 0) return fence.wait();
  for (Backoff backoff; !fence.passed();) backoff.pause();
}

// `wait` is for the heap's context. The heap then learns that all earlier frees have been passed.
CUresult wait_and_catch_up(Gpu& gpu, CUresult (*wait)(CUcontext) = wait_for) {
  const Epoch epoch = LockedHeap(gpu.heap()).memory().timeline.end_epoch();
  const CUresult result = wait(gpu.driver.contexts().primary());
  if (result != CUDA_SUCCESS) return result;
  LockedHeap heap(gpu.heap());
  Epoch& passed = heap.memory().timeline.device().passed;
  passed = std::max(passed, epoch);
  heap.catch_up(nullptr, Timeline::Reach::None);
  return result;
}

// Returns whether that took the heap's context.
bool free_allocations_of(CUcontext context) {
  bool any = false;
  for (auto& [address, allocation] : take_allocations_of(context)) {
    if (allocation.on_heap) {
      any = allocation.gpu->heap().try_free(address).requested > 0 || any;
    } else {
      free_in_driver(address, allocation, [] { return CUDA_SUCCESS; });
    }
  }
  any = unmap_opened_blocks_of(context) || any;
  forget_captures_of(context);
  forget_pinned_memory_of(context);
  return any;
}

// Gives back all that is idle in the heap's context. A fault may have ruined it, and then the pages
// stay for the next context.
void empty_context(Gpu& gpu) {
  if (gpu.heap_if_used() != nullptr) {
    ignoring_errors([&] { wait_and_catch_up(gpu); });
    ignoring_errors([&] {
      gpu.clearing.give_back_spares(gpu.heap());
      trim(gpu.heap());
    });
  }
  if (gpu.driver.captures().any_open()) return;
  // Releasing them later would bring the context back.
  host_store::trim_spare_pages(gpu.driver, {}, 0);
  ignoring_errors(host_store::release_spare_buffers);
  ignoring_errors([] { runtime().pinned_heap(DriverKind::Cuda).trim(); });
  ignoring_errors([] { runtime().staging_heap(DriverKind::Cuda).trim(); });
  gpu.driver.recorder().await_briefly();
}

void context_has_ended(Gpu& gpu) {
  gpu.driver.forget_events();
  gpu.clearing.forget_stream(gpu.heap_if_used());
  for (Gpu* each : Gpu::all()) each->peers &= ~(std::uint64_t{1} << gpu.driver.device());
  Heap* heap = gpu.heap_if_used();
  if (heap != nullptr && !heap->stitching() && usage(*heap).idle_bytes > 0 &&
      allocation_hook(gpu.driver) != nullptr) {
    gpu.stop_serving("the heap's segments went with a context that the program destroyed");
  }
}

// `end` destroys the heap's context for certain.
CUresult end_heaps_context(Gpu& gpu, const std::function<CUresult()>& end) {
  ignoring_errors([&] { check::before_context_ends(gpu.driver); });
  ignoring_errors([&] { free_allocations_of(gpu.driver.contexts().primary()); });
  ignoring_errors([&] { empty_context(gpu); });
  gpu.driver.contexts().let_go();
  const CUresult result = end();
  context_has_ended(gpu);
  return result;
}

// Whether gpuheap has the context for nothing but the shim, and so can let it end.
bool only_shim_uses(Gpu& gpu) {
  return std::ranges::all_of(*runtime().heaps(), [&](const std::shared_ptr<Heap>& heap) {
    const Stats stats = heap->stats();
    return &heap->driver() != &gpu.driver ||
           (heap->shared() && stats.allocations == stats.of(Library::Cuda).allocations);
  });
}

bool is_active(CUdevice device) {
  unsigned flags = 0;
  int active = 0;
  return cuda().cuDevicePrimaryCtxGetState(device, &flags, &active) == CUDA_SUCCESS && active != 0;
}

// The primary context of a device that is in use, without making one.
CUcontext active_primary(CUdevice device) {
  CUcontext context = nullptr;
  if (!is_active(device)) return nullptr;
  GPUHEAP_CUDA(cuDevicePrimaryCtxRetain, &context, device);
  GPUHEAP_CUDA(cuDevicePrimaryCtxRelease, device);
  return context;
}

}  // namespace

CUresult free_and_wait(Gpu& gpu, Address block) {
  if (gpu.peers != 0) {
    for (Gpu* peer : Gpu::all()) {
      if ((gpu.peers >> peer->driver.device() & 1U) == 0) continue;
      peer->driver.captures().unless_open(
          [&] { return wait_for(peer->driver.contexts().primary()) == CUDA_SUCCESS; });
    }
  }
  gpu.heap().try_free(block);
  return wait_and_catch_up(gpu);
}

CUresult wait_during_capture(CUcontext context) {
  const CudaScope relaxed(context);
  return StandIn(context).free();
}

void catch_up_during_capture(Gpu& gpu) { wait_and_catch_up(gpu, wait_during_capture); }

bool wait_by_fences(Gpu& gpu) {
  if (cuda().cuCtxRecordEvent == nullptr) return false;
  if (WorkObserver* observer = work_observer(DriverKind::Cuda)) {
    observer->recorded(this_threads_event(), {&gpu.driver, kEveryStream});  // A wait begins.
  }
  std::vector<std::unique_ptr<Fence>> fences;
  for (Gpu* each : Gpu::all()) {
    if (each != &gpu && (gpu.peers >> each->driver.device() & 1U) == 0) continue;
    if (fences.emplace_back(each->driver.captures().fence_device()) == nullptr) return false;
  }
  for (const auto& fence : fences) wait_as_the_program_would(*fence);
  return true;
}

CUresult retain_primary(const Original& original, CUcontext* context, CUdevice device) {
  return with_room([&] {
    const std::lock_guard guard(context_calls(device));
    const CUresult result = original(context, device);
    if (result == CUDA_SUCCESS) ++Gpu::of(device).references;
    return result;
  });
}

// The program may hold references that the shim has not seen, so only the driver can say whether
// this one is the last.
CUresult release_primary(const Original& original, CUdevice device) {
  if (IdleMemory::process_is_exiting() || !is_active(device)) return original(device);
  const std::lock_guard guard(context_calls(device));
  Gpu& gpu = Gpu::of(device);
  CudaContexts& contexts = gpu.driver.contexts();
  CUcontext primary = active_primary(device);
  const bool is_heaps = contexts.is_primary(primary);
  if (--gpu.references > 0 || (is_heaps && !only_shim_uses(gpu))) return original(device);
  const ContextEnd end(device);
  if (is_heaps) {
    ignoring_errors([&] { check::before_context_ends(gpu.driver); });
    ignoring_errors([&] { empty_context(gpu); });
    contexts.let_go();
  }
  const CUresult result = original(device);
  if (is_active(device)) return result;
  forget_executables_of(primary, /*is_primary=*/true);
  if (is_heaps) context_has_ended(gpu);
  // To give back the blocks that were never freed, the heap has a context once more.
  if (free_allocations_of(primary)) end_heaps_context(gpu, [] { return CUDA_SUCCESS; });
  return result;
}

CUresult reset_primary(const Original& original, CUdevice device) {
  const std::lock_guard guard(context_calls(device));
  CUcontext primary = active_primary(device);
  if (primary == nullptr) return original(device);
  const ContextEnd end(device);
  const Ties until_it_has_ended = forget_executables_of(primary, /*is_primary=*/true);
  Gpu& gpu = Gpu::of(device);
  if (gpu.driver.contexts().is_primary(primary)) {
    return end_heaps_context(gpu, [&] { return original(device); });
  }
  free_allocations_of(primary);
  return original(device);
}

CUresult create_context(const Original& original, Word a, Word b, Word c, Word d, Word e) {
  const CUresult result = with_room([&] { return original(a, b, c, d, e); });
  // It may have the handle of a context whose blocks another thread is still freeing.
  if (const Gpu* gpu = result == CUDA_SUCCESS ? Gpu::of(current_context()) : nullptr) {
    const std::lock_guard that_is_over(context_calls(gpu->driver.device()));
  }
  return result;
}

CUresult destroy_context(const Original& original, CUcontext context) {
  Gpu* gpu = Gpu::of(context);
  if (gpu == nullptr) return original(context);
  const std::lock_guard guard(context_calls(gpu->driver.device()));
  if (context == active_primary(gpu->driver.contexts().device())) return original(context);
  const ContextEnd end(gpu->driver.device());
  const Ties until_it_has_ended =
      forget_executables_of(context, gpu->driver.contexts().is_primary(context));
  if (gpu->driver.contexts().is_primary(context)) {
    return end_heaps_context(*gpu, [&] { return original(context); });
  }
  free_allocations_of(context);
  return original(context);
}

CUresult destroy_green_context(const Original& original, CUgreenCtx green) {
  CUcontext context = nullptr;
  if (cuda().cuCtxFromGreenCtx(&context, green) != CUDA_SUCCESS) return original(green);
  const Ties until_it_has_ended = forget_executables_of(context, /*is_primary=*/false);
  return original(green);
}

CUresult attach_context(const Original& original, CUcontext* context, unsigned flags) {
  const CUresult result = original(context, flags);
  const std::lock_guard guard(attaching);
  if (result == CUDA_SUCCESS) attached.insert(*context);
  return result;
}

// It destroys a context to which nobody else has attached.
CUresult detach_context(const Original& original, CUcontext context) {
  std::unique_lock lock(attaching);
  const bool is_shared = !attached.extract(context).empty();
  lock.unlock();
  return is_shared ? original(context) : destroy_context(original, context);
}

CUresult enable_peer_access(const Original& original, CUcontext owner, unsigned flags) {
  const CUresult result = original(owner, flags);
  const Gpu* reader = result == CUDA_SUCCESS ? Gpu::of(current_context()) : nullptr;
  Gpu* gpu = reader != nullptr ? Gpu::of(owner) : nullptr;
  if (gpu != nullptr && gpu != reader) gpu->peers |= std::uint64_t{1} << reader->driver.device();
  return result;
}

}  // namespace gpuheap::shim
