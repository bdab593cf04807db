#pragma once

// What a program asks of a device, as the checker hears of it: from CUPTI for every library's calls
// to CUDA, and from `transfer/` for gpuheap's own on either driver.

#include <vector>

#include "base/calling_thread.hpp"
#include "base/library.hpp"
#include "driver/choice.hpp"

namespace gpuheap {

inline constexpr StreamHandle kEveryStream = ~StreamHandle{0};  // For events, and not for work.

struct Queue {
  Driver* device = nullptr;
  StreamHandle stream = kDefaultStream;
};

Address this_threads_event();

// Eight bytes of a kernel's arguments, which may be a pointer.
struct Word {
  Address value = 0;
  void* place = nullptr;  // Null where it cannot be changed.
  // Large arguments have padding and unused slots, which hold the pointers of earlier launches.
  bool may_be_stale = false;
  bool is_whole_argument = false;  // For a host function: an array that the function keeps alive.
  std::uint16_t slot = 0;          // Counts words from the first argument.
  bool is_first = false;           // Of its own argument.
  std::uint16_t bytes_to_end = 0;  // Likewise.
};

struct Work {
  enum class Kind : std::uint8_t {
    Kernel,
    Function,  // Of a host stream, where it stands in for a kernel.
    Graph,
    Upload,
    Download,
    Copy,
    Fill,
    Unknown,  // It may read or write anything.
    Flag,     // It stores a word, or waits for one.
  };

  Kind kind = Kind::Unknown;
  Queue queue;
  const std::string* name = nullptr;  // Of a kernel or function: see `lasting_name`.
  std::span<const Word> words;
  Address graph = 0;
  Rows to;
  Rows from;
  bool waits = false;          // The call returns when the stream is done with it.
  bool pageable = false;       // Its host side is, though the call is an asynchronous one.
  bool pinned = false;         // Its host side is.
  bool seems_to_wait = false;  // The call has a blocking form, though it may return a little early.
  std::uint32_t leading_count = 0;  // A kernel's first argument, if that has four bytes.
  CaptureId capture = kNoCapture;
};

// A stream stores a flag or calls the host, by which the program can learn of its progress.
struct Signal {
  // A known function is one of `Stream.call`, which reaches only the addresses in `words`.
  enum class Kind : std::uint8_t { Flag, KnownFunction, Function };

  Kind kind = Kind::Function;
  Span flag;
  std::span<const Word> words;
  CaptureId capture = kNoCapture;
};

// One string for each text, for the life of the process.
const std::string* lasting_name(std::string_view text);

// Its calls come with no lock of gpuheap's held, and never throw.
class WorkObserver {
 public:
  virtual ~WorkObserver() = default;

  // `before` may change the words in their places. The caller restores them before `after`.
  virtual void before(const Work& work) noexcept = 0;
  virtual void after(const Work& work, bool queued) noexcept = 0;

  // An event is known by any number that is its own while it exists. A wait for a stream counts as
  // `this_threads_event`, recorded before the wait and seen done after it.
  virtual void recorded(Address event, Queue queue) noexcept = 0;
  virtual void waits_for(Address event, Queue queue) noexcept = 0;
  virtual void will_await_event() noexcept = 0;  // On the host.
  virtual void saw_done(Address event) noexcept = 0;
  virtual void waited_for_all() noexcept = 0;  // A pause has, and is about to return.
  virtual void stream_made(StreamHandle stream, bool by_library) noexcept = 0;
  virtual void will_destroy(Queue queue) noexcept = 0;
  virtual void will_queue_host_function() noexcept = 0;  // On a GPU, whose queues can fill up.
  virtual void will_signal(Queue queue, const Signal& signal) noexcept = 0;
  // The stream is ordered by more than events and waits. `kEveryStream`: any that launches a graph.
  virtual void has_hidden_order(Queue queue) noexcept = 0;

  // Blocks of the pinned heap. One that is `kept` has fences that hold back its reuse.
  virtual void pinned_taken(Span block) noexcept = 0;
  virtual void pinned_freed(Span block, Library library, bool kept) noexcept = 0;
  virtual void will_unpin(Address buffer) noexcept = 0;  // Of the driver's own pinned memory.

  virtual void count_captures(int more) noexcept = 0;
  // A capture, a graph and an executable graph are each known by a number. `from` is zero for one
  // that is gone, and both are if any graph's arguments may have changed.
  virtual void graph_made(Address graph, Address from) noexcept = 0;

  // Work can reach the block by a handle from now on, such as a texture's or another process's.
  virtual void handle_made(Address any_address) noexcept = 0;

  virtual void driver_gave_memory(bool managed) noexcept = 0;
  virtual void driver_will_free(Address address) noexcept = 0;
  virtual void context_lost(const std::string& error) noexcept = 0;
  // Whether calls that are not gpuheap's own are reported from now on.
  virtual void set_watching(bool watching) noexcept = 0;
};

using WorkObserverOf = WorkObserver* (*)(DriverKind kind);
void set_work_observers(WorkObserverOf observer_of);
// Null if nobody looks on, and inside an `Unwatched`.
WorkObserver* work_observer(DriverKind kind);

// Queues work by `call`, in sight of whoever looks on.
template <class Call>
void watched(Work work, const Call& call) {
  WorkObserver* observer = work_observer(kind_of(*work.queue.device));
  if (observer == nullptr) [[likely]] {
    return call();
  }
  work.capture = work.queue.device->streams().capture_id(work.queue.stream);
  observer->before(work);
  try {
    const Unwatched parts;
    call();
  } catch (const std::exception&) {
    observer->after(work, /*queued=*/false);
    throw;
  }
  observer->after(work, /*queued=*/true);
}

void restart_names_in_child();

}  // namespace gpuheap
