// NumPy's data allocator, on the host driver.

#include <cstring>
#include <unordered_map>

#include "base/error.hpp"
#include "driver/host/memory.hpp"
#include "frontends/python/array_pages.hpp"
#include "frontends/python/libraries.hpp"
#include "heap/reclaiming.hpp"

namespace gpuheap::bindings {
namespace {

// `PyDataMem_Handler` in version 1, and the place of `PyDataMem_DefaultHandler` in NumPy's table of
// calls. Both belong to its stable binary interface, so the build needs no NumPy.
struct Handler {
  std::array<char, 127> name;
  std::uint8_t version;
  void* context;
  void* (*malloc)(void* context, std::size_t nbytes);
  void* (*calloc)(void* context, std::size_t count, std::size_t item_bytes);
  void* (*realloc)(void* context, void* data, std::size_t nbytes);
  void (*free)(void* context, void* data, std::size_t nbytes);
};
constexpr std::size_t kDefaultHandlerSlot = 306;
constexpr const char* kHandlerCapsule = "mem_handler";

constexpr std::size_t kWorthMoving = MiB;  // A smaller array is copied.

// Arrays that are older than this stay with the earlier handler, and so do those made inside a
// stream's host function, which may not call the heap.
class Arrays {
 public:
  Arrays(std::shared_ptr<Heap> heap, const Handler& earlier)
      : heap_(std::move(heap)), earlier_(earlier), stream_(new OwnedStream(*heap_)) {}

  void* malloc(std::size_t nbytes) noexcept {
    if (HostFunction::running()) return earlier_.malloc(earlier_.context, nbytes);
    return try_to_take(std::max<std::size_t>(nbytes, 1), /*for_a_move=*/false);
  }

  void* calloc(std::size_t count, std::size_t item_bytes) noexcept {
    if (HostFunction::running()) return earlier_.calloc(earlier_.context, count, item_bytes);
    std::size_t nbytes = 0;
    void* data = __builtin_mul_overflow(count, item_bytes, &nbytes) ? nullptr : malloc(nbytes);
    if (data != nullptr) array_pages::clear(data, nbytes);
    return data;
  }

  void* realloc(void* data, std::size_t nbytes) noexcept {
    if (data == nullptr) return malloc(nbytes);
    const std::size_t before = look_up(data, /*forget=*/false).nbytes;
    if (before == 0) return earlier_.realloc(earlier_.context, data, nbytes);
    // The checker's poison lives in the pages, so they stay where they are.
    const bool move_pages =
        std::min(before, nbytes) >= kWorthMoving && !checked() && !HostFunction::running();
    void* moved = move_pages ? try_to_take(nbytes, /*for_a_move=*/true) : malloc(nbytes);
    if (moved == nullptr) return nullptr;
    if (move_pages) {
      array_pages::move(data, before, moved, nbytes);
      array_pages::prefer_huge(moved, nbytes);
    } else {
      std::memcpy(moved, data, std::min(before, nbytes));
    }
    free(data, before);
    return moved;
  }

  void free(void* data, std::size_t claimed_bytes) noexcept {
    const Array array = look_up(data, /*forget=*/true);
    if (array.nbytes == 0) return earlier_.free(earlier_.context, data, claimed_bytes);
    if (array.moved) {
      array_pages::renew(data, array.nbytes);
    } else if (!stays_warm(data, array)) {
      array_pages::release(data, array.nbytes);
    }
    heap_->try_free(address_of(data));
  }

  void before_fork() { lock_.lock(); }
  void resume_in_parent() { lock_.unlock(); }
  void restart_in_child() {
    stream_ = new OwnedStream(*heap_);  // The old one stayed behind with the parent.
    lock_.unlock();
  }

 private:
  struct Array {
    std::size_t nbytes = 0;  // Zero for memory of the earlier handler.
    bool stitched = false;
    bool moved = false;
  };

  [[nodiscard]] bool checked() const { return allocation_hook(heap_->driver()) != nullptr; }

  bool stays_warm(void* data, const Array& array) {
    constexpr std::size_t kLargestChecked = 32 * MiB;
    // The checker is about to read the block and fill it with poison.
    if (checked()) return !array.stitched && array.nbytes < kLargestChecked;
    bool warm = false;
    const std::lock_guard guard(lock_);
    ignoring_errors([&] {
      warm = array.stitched
                 ? warm_.admit_stitched({address_of(data), address_of(data) + array.nbytes})
                 : warm_.admit(array.nbytes);
    });
    return warm;
  }

  // NumPy raises an error of its own, but the heap's reaches the summary and the trace.
  void* try_to_take(std::size_t nbytes, bool for_a_move) noexcept {
    void* data = nullptr;
    ignoring_errors([&] {
      try {
        data = take(nbytes, for_a_move);
      } catch (nb::python_error& error) {
        call_python([&] { error.discard_as_unraisable("a callback of Heap.on_pressure"); });
      }
    });
    return data;
  }

  void* take(std::size_t nbytes, bool for_a_move) {
    const auto stitches = [&] {
      return nbytes > kLargestSmall ? heap_->stats().stitched_allocations : 0;
    };
    const std::uint64_t stitches_before = stitches();
    const Address address =
        heap_->allocate({.nbytes = nbytes,
                         .stream = stream_->ref(),
                         .alignment = for_a_move ? array_pages::page_size() : kMinAlignment,
                         .library = Library::NumPy});
    void* data = pointer_to(address);
    if (!for_a_move) array_pages::prefer_huge(data, nbytes);
    Rollback give_back([&] { heap_->try_free(address); });
    const Array array{nbytes, stitches() != stitches_before, for_a_move};
    const std::lock_guard guard(lock_);
    if (!array.stitched) warm_.allocated(nbytes);
    live_.emplace(data, array);
    give_back.dismiss();
    return data;
  }

  Array look_up(void* data, bool forget) {
    const std::lock_guard guard(lock_);
    const auto found = live_.find(data);
    if (found == live_.end()) return {};
    const Array array = found->second;
    if (forget) live_.erase(found);
    return array;
  }

  std::shared_ptr<Heap> heap_;
  const Handler& earlier_;
  // It never has work. NumPy writes at once, so it must not get what a real stream has just freed.
  OwnedStream* stream_;
  array_pages::WarmBlocks warm_;
  SpinLock lock_;  // NumPy may call without the GIL.
  // Kept here, since a forked child's heap knows nothing of the arrays it inherits.
  std::unordered_map<void*, Array> live_;
};

Arrays* arrays = nullptr;  // Never destroyed: arrays die until the very end.

Handler handler{
    .name = {"gpuheap"},
    .version = 1,
    .context = nullptr,
    .malloc = [](void*, std::size_t nbytes) { return arrays->malloc(nbytes); },
    .calloc = [](void*, std::size_t count,
                 std::size_t each) { return arrays->calloc(count, each); },
    .realloc = [](void*, void* data, std::size_t nbytes) { return arrays->realloc(data, nbytes); },
    .free = [](void*, void* data, std::size_t nbytes) { arrays->free(data, nbytes); }};

// `PyDataMem_SetHandler` holds for one context only, so every new thread would escape it. This
// changes what the default handler points to instead.
void hook_numpy(const HeapHandle& heap, const nb::capsule& table) {
  if (arrays != nullptr) return;
  auto* capsule = *static_cast<PyObject***>(table.data())[kDefaultHandlerSlot];
  const auto* earlier = static_cast<Handler*>(PyCapsule_GetPointer(capsule, kHandlerCapsule));
  if (earlier == nullptr) throw nb::python_error();

  trim(*heap.heap);
  if (heap.heap->stats().held_bytes > 0) {
    throw Error("The host heap is already in use. Ask for NumPy before allocating from it.");
  }
  HostMemory::keep_pages_private();
  arrays = new Arrays(heap.heap, *earlier);
  runtime().forks().add({[] { arrays->before_fork(); }, [] { arrays->resume_in_parent(); },
                         [] { arrays->restart_in_child(); }});
  PyCapsule_SetPointer(capsule, &handler);
}

}  // namespace

void bind_numpy(nb::module_& module) { module.def("hook_numpy", &hook_numpy); }

}  // namespace gpuheap::bindings
