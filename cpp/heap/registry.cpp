#include "heap/registry.hpp"

#include <pthread.h>

#include <thread>

#include "base/error.hpp"
#include "driver/fence_recorder.hpp"
#include "heap/environment.hpp"
#include "record/work_observer.hpp"

namespace gpuheap {
namespace {

// Its lock is taken before a heap's, never after.
struct Registry {
  SpinLock lock;
  std::set<Heap*> heaps;
  std::map<const Driver*, std::shared_ptr<Heap>> shared;
  std::optional<HeapOptions> shared_options;
};

Registry& registry = *new Registry;  // Never destroyed: blocks are freed until the very end.

void restart_in_child() {
  for (Heap* heap : registry.heaps) heap->restart_after_fork();
  registry.lock.unlock();
}

[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { registry.lock.lock(); }, [] { registry.lock.unlock(); }, restart_in_child);

// True unless it is worth trying again. A heap that fails to close has lost its device.
bool try_to_close(Heap& heap) {
  bool finished = true;
  ignoring_errors([&] { finished = heap.try_close(); });
  return finished;
}

bool try_to_destroy(Heap* heap) {
  if (!try_to_close(*heap)) return false;
  {
    const std::lock_guard guard(registry.lock);
    registry.heaps.erase(heap);
  }
  delete heap;
  return true;
}

template <class Attempt>
void now_or_from_a_thread(const Attempt& attempt) noexcept {
  if (attempt()) return;
  ignoring_errors([&] {
    std::thread([attempt] {
      constexpr std::chrono::milliseconds kPatience{5};
      while (!attempt()) std::this_thread::sleep_for(kPatience);
    }).detach();
  });
}

void destroy(Heap* heap) noexcept {
  now_or_from_a_thread([heap] { return try_to_destroy(heap); });
}

void destroy_stream(Driver& driver, StreamHandle stream) {
  if (WorkObserver* observer = work_observer(kind_of(driver)))
    observer->will_destroy({&driver, stream});
  {
    const std::lock_guard guard(registry.lock);
    for (Heap* heap : registry.heaps) heap->forget_stream(driver, stream);
  }
  driver.captures().remove_stream(stream);  // Its heap may be closed by now.
  const auto destroy_unless_leased = [&driver, stream] {
    if (driver.recorder().streams_are_leased()) return false;
    ignoring_errors([&] { trying_twice([&] { driver.streams().destroy_stream(stream); }); });
    return true;
  };
  now_or_from_a_thread(destroy_unless_leased);
}

}  // namespace

std::shared_ptr<Heap> create_heap(Driver& driver, const HeapOptions& options) {
  std::shared_ptr<Heap> heap(new Heap(driver, options, /*shared=*/false), destroy);
  const std::lock_guard guard(registry.lock);
  registry.heaps.insert(heap.get());
  return heap;
}

std::shared_ptr<Heap> shared_heap(Driver& driver) {
  const std::lock_guard guard(registry.lock);
  if (const auto found = registry.shared.find(&driver); found != registry.shared.end()) {
    return found->second;
  }
  if (!registry.shared_options) registry.shared_options = options_from_environment();
  auto heap = std::make_shared<Heap>(driver, *registry.shared_options, /*shared=*/true);
  registry.heaps.insert(heap.get());
  return registry.shared[&driver] = std::move(heap);
}

void configure_shared_heaps(const HeapOptions& options) {
  const std::lock_guard guard(registry.lock);
  if (!registry.shared.empty() &&
      options.stitch != registry.shared_options.value_or(options).stitch) {
    throw Error("Stitching cannot be switched once a shared heap exists. Choose before first use.");
  }
  registry.shared_options = options;
  for (const auto& [driver, heap] : registry.shared) heap->set_limit(options);
}

void close_when_done(const std::shared_ptr<Heap>& heap) noexcept {
  now_or_from_a_thread([heap] { return try_to_close(*heap); });
}

std::shared_ptr<DeclaredCapture> declare_capture(Driver& driver) {
  {
    const std::lock_guard guard(registry.lock);
    for (Heap* heap : registry.heaps) {
      // An error here is not the capture's, and the heap's next call will raise it.
      if (&heap->driver() == &driver) ignoring_errors([&] { heap->prepare_for_capture(); });
    }
  }
  return driver.captures().declare();
}

void show_heaps_to_journal() {
  const std::lock_guard guard(registry.lock);
  for (Heap* heap : registry.heaps) heap->show_to_journal();
}

FoundAddress locate_in_any_heap(Address address) {
  const std::lock_guard guard(registry.lock);
  for (Heap* heap : registry.heaps) {
    const Location location = heap->locate(address);
    if (location.kind == Location::Kind::Elsewhere) continue;
    return {location, &heap->driver(), heap->shared() ? heap : nullptr};
  }
  return {};
}

bool heaps_were_inherited() {
  const std::lock_guard guard(registry.lock);
  return std::ranges::any_of(registry.heaps, &Heap::inherited);
}

OwnedStream::OwnedStream(Heap& heap)
    : driver_(heap.driver()), handle_(driver_.streams().create_stream()) {
  // Known from the start, so that a capture on it is seen even if it never allocates.
  Rollback discard([&] { destroy_stream(driver_, handle_); });
  heap.introduce_stream(ref());
  discard.dismiss();
}

OwnedStream::~OwnedStream() {
  HostFunction::run_outside(
      [&driver = driver_, handle = handle_] { destroy_stream(driver, handle); });
}

}  // namespace gpuheap
