#pragma once

#include <mutex>

#include "base/spin_lock.hpp"
#include "heap/allocation_hook.hpp"
#include "heap/loans.hpp"
#include "heap/patience.hpp"
#include "heap/survey.hpp"

namespace gpuheap {

struct HeapOptions {
  std::size_t limit = kUnlimited;
  double limit_share = 1;  // Of the device. The smaller of the two holds.
  bool stitch = true;
};

struct FreedBlock {
  std::size_t requested = 0;  // Zero if the address named no live block.
  StreamHandle stream = kDefaultStream;
};

// What an address is to a heap.
struct Location {
  enum class Kind : std::uint8_t {
    Elsewhere,
    Unused,  // The heap's, but freed or never handed out.
    Block,   // In a live block, or in the padding after it.
    PrivatePages,
  };

  Kind kind = Kind::Elsewhere;
  Span span;  // The bytes that may be used.
  Library library = Library::Buffers;
};

// The memory of one device, for any number of threads. Make one through `heap/registry.hpp`.
//
// One lock guards the `Allocator`. Under it nothing waits and no foreign code runs: a wait drops
// the lock and the GIL, and so does a pressure callback.
class Heap {
 public:
  Heap(Driver& driver, const HeapOptions& options, bool shared);

  // Zero bytes give address zero. `try_allocate` also gives zero where `allocate` would throw
  // `OutOfMemory`.
  Address allocate(const Request& request);
  Address try_allocate(const Request& request);

  // Why a request failed.
  [[nodiscard]] std::string state_shortage(std::size_t nbytes, std::size_t ceiling = kUnlimited);
  // Adds to that who has the device's memory, and what to try. The result is also recorded.
  std::string explain_shortage(std::size_t nbytes, const std::string& headline);

  // `try_free` accepts any address. `free` throws for one that is no live block, unless the block
  // may have gone with the heap or stayed behind in the parent process.
  FreedBlock try_free(Address address, bool stream_exists = false) noexcept;
  void free(Address address, bool stream_exists = false);

  // The block is not reused until the work that `stream` has at its free is done. Returns false if
  // the address is no live block.
  bool used_on(Address address, const StreamRef& stream);

  Location locate(Address address);

  // Gives back every page without a block. Waits for the streams that may still use one.
  void trim();
  // What a library's own call of that kind does: it waits for the whole device first, and gives up
  // what graphs may name. Unless it is the `last_resort`, it keeps what the library likely would.
  void empty_cache(Library library, bool last_resort = false);
  // Waits for the device, for a bounded time, if much memory waits for it. cuMemFree keeps a loop
  // from running far ahead of the device in this way, and from filling it with dead blocks.
  void hold_back_frees();
  // Fences what has been freed so far, which stays out of reach once a capture has begun.
  void prepare_for_capture();
  // Waits likewise, then gives back everything. Does nothing on a closed heap.
  void close();
  // The same for a heap that nobody uses any more, if it can be done at once; else returns false.
  bool try_close();
  // Keeps the live blocks mapped through a `close`, for whoever still has their addresses. The end
  // of a claim returns true if closing is now due: see `close_when_done`.
  void claim();
  bool end_claim() noexcept;

  // Addresses whose pages the caller commits and releases itself, under the same limit. Spans are
  // multiples of `kGranule`. Releasing waits for the whole device.
  Span reserve_private(std::size_t size);
  void commit_private(Span span, std::size_t page_size);
  void release_private(Span span);
  void unreserve_private(Span range);

  // Needs stitching: segments have no pages. They stay valid while the block is live.
  // `use` runs under the lock, so that no other thread can release them meanwhile.
  BlockPages find_pages(Address address,
                        const std::function<void(std::span<const Page>)>& use = nullptr);
  // See `segment_of`. Empty if the address is no live block.
  std::optional<Span> find_segment(Address address);

  // For an inspector. None of these waits: see `Loans`.
  std::optional<Layout> lend(const Request& request, GuardMode guard_mode, Address outside = 0);
  bool renew_block(Address address, const Request& request) noexcept;
  void withdraw_block(Address address) noexcept;  // In place of the free, if no program got it.
  void release_block(Address address, Release ending) noexcept;
  void forget_poison() noexcept;
  void release_guard_slots();

  void introduce_stream(const StreamRef& lasting_stream);
  void forget_stream(const Driver& driver, StreamHandle stream) noexcept;
  // Sets aside up to `request.nbytes` under the limits, for a library's own allocator to take, and
  // returns how much. One thread at a time has a promise, and it must count what was taken first.
  std::size_t promise_room(const Request& request);
  void end_promise() noexcept;
  void set_outside_use(const OutsideUse& use, Library library = Library::PyTorch);
  // For the journal: one block of such memory. `journal::freed` ends it.
  void note_outside_block(const journal::BlockFacts& block, StackId stack);
  void observe_held(HeldObserver observer);  // It first hears of what is held already.
  void show_to_journal();                    // Its live blocks, and what it holds.
  void set_limit(const HeapOptions& options);
  void reset_peaks();

  Stats stats();
  std::size_t limit();
  std::size_t held_for_others(Library library);
  std::size_t idle_bytes();  // Held for blocks, and not live.
  struct HeldApart {
    std::size_t private_bytes = 0;
    OutsideUse outside;
  };
  HeldApart held_apart();
  Survey survey();
  void validate();
  bool closed();

  [[nodiscard]] Driver& driver() const { return driver_; }
  [[nodiscard]] std::uint32_t id() const { return id_; }
  [[nodiscard]] bool stitching() const { return stitching_; }
  [[nodiscard]] bool shared() const { return shared_; }
  [[nodiscard]] bool inherited() const { return forks_ > 0; }
  [[nodiscard]] unsigned forks() const { return forks_; }  // A block belongs to one such count.

  // In a forked child: starts empty, and leaves the parent's memory alone.
  void restart_after_fork();

 private:
  using Lock = std::unique_lock<SpinLock>;
  using Attempt = std::function<bool()>;

  Allocator& open_allocator() {
    if (allocator_ == nullptr || closing_ || retired_) [[unlikely]] {
      throw_closed();
    }
    return *allocator_;
  }
  [[noreturn, gnu::noinline]] static void throw_closed();
  bool worth_trying(const Request& request) {
    const std::size_t budget = open_allocator().ledger.budget(kUnlimited);
    return request.nbytes > 0 && request.nbytes <= budget;
  }
  [[nodiscard]] std::size_t limit_of(const HeapOptions& options) const;

  [[nodiscard]] Loans* loans() const { return allocator_ != nullptr ? loans_.get() : nullptr; }
  [[nodiscard]] Block* find_live(Address address) const;  // Among the loans too.

  // The first two may drop the lock, and leave it so.
  FreedBlock free_block(Lock& lock, Block& block, bool stream_exists);
  [[gnu::noinline]] void fence_users(Lock& lock, const Block& parked) noexcept;
  // Empty outside such a context, and null if it cannot be fenced now.
  std::optional<std::unique_ptr<Fence>> fence_separate_context(Address freed) noexcept;
  [[gnu::noinline]] FreedBlock free_observed(Address address, bool stream_exists);
  void adopt_into_journal(const Block& block, Address address) const;
  [[gnu::noinline]] Address allocate_observed(const Request& request);
  [[gnu::noinline]] Address allocate_contended(const Request& request);
  [[gnu::noinline]] Address allocate_anew(Lock lock, const Request& request,
                                          Timeline::Target target);
  Address allocate_inspected(AllocationHook& hook, const Request& request);

  // These take the lock held, and return with it held, but drop it in between.
  Address take_block(Lock& lock, const Request& request);
  Address take_new_block(Lock& lock, const Request& request, Timeline::Target target);
  [[gnu::noinline]] const Block* reuse_after_brief_wait(Lock& lock, const Request& request);
  [[gnu::noinline]] const Block* allocate_at_limit(Lock& lock, const Request& request);
  void wait_for_freed_blocks(Lock& lock);
  bool relieve(Lock& lock, const Request& request, bool needs_new_pages, const Attempt& attempt);
  bool retry_as_streams_pass(Lock& lock, bool needs_new_pages, const Attempt& attempt);
  void release_idle_memory(Lock& lock);
  bool streams_are_done(Epoch goal);
  void wait_for_users(Lock& lock);
  void wait_for_device(Lock& lock);
  void release_everything(Lock& lock);

  SpinLock lock_;
  std::unique_ptr<Allocator> allocator_;  // Null once closed.
  std::unique_ptr<Loans> loans_;          // Null until the first.
  bool closing_ = false;
  bool retired_ = false;  // Closed to its users, and waiting for the end of the claims.
  std::size_t claims_ = 0;
  std::size_t inspected_allocations_ = 0;  // Under way, and maybe writing to their loans.
  Patience patience_;
  std::uint64_t promised_to_ = 0;  // A thread's number.
  Epoch abandoned_at_ = kForever;  // The first `try_close`: later work is not the heap's.
  Driver& driver_;
  std::uint32_t id_;
  bool stitching_;
  bool shared_;
  unsigned forks_ = 0;
  std::size_t limit_;
  Stats final_stats_;
};

// The body of the fast path, and of its twin for observers.
[[gnu::always_inline]] inline FreedBlock Heap::free_block(Lock& lock, Block& block,
                                                          bool stream_exists) {
  const FreedBlock freed{block.requested, block.lane->stream};
  allocator_->free(block, stream_exists);
  if (block.state == Block::State::Parked) [[unlikely]] {
    fence_users(lock, block);
  }
  return freed;
}

}  // namespace gpuheap
