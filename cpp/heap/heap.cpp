// The calls on blocks, and those that only read or set something.

#include "heap/heap.hpp"

#include "base/error.hpp"
#include "record/events.hpp"

namespace gpuheap {
namespace {

std::atomic<std::uint32_t> last_heap_id{0};

[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Request& request) {
  if (request.nbytes > kUnlimited) {
    throw InvalidArgument("A size above 2**62 bytes is too large for any device.");
  }
  throw InvalidArgument("An alignment must be a power of two of at most 2 MiB, not " +
                        std::to_string(request.alignment) + ".");
}

bool sensible(const Request& request) {
  return request.nbytes <= kUnlimited && request.alignment - 1 < kGranule &&
         (request.alignment & (request.alignment - 1)) == 0;
}

[[noreturn]] void throw_no_block(Address address) {
  throw InvalidArgument("No live block of this heap starts at " + format_address(address) + ".");
}

}  // namespace

Heap::Heap(Driver& driver, const HeapOptions& options, bool shared)
    : driver_(driver),
      id_(++last_heap_id),
      stitching_(options.stitch && driver.info().virtual_memory),
      shared_(shared),
      limit_(limit_of(options)) {
  allocator_ = std::make_unique<Allocator>(driver, id_, limit_, stitching_, shared);
}

// This and `try_free` take in all that they call, except what is marked `noinline`. Left to itself,
// the compiler spends its budget for inlining on the rest of the library.
[[gnu::flatten]] Address Heap::try_allocate(const Request& request) {
  if (!sensible(request)) refuse(request);
  HostFunction::forbid("allocate");
  if (observed()) [[unlikely]] {
    return allocate_observed(request);
  }
  Lock lock(lock_, std::try_to_lock);
  if (!lock.owns_lock()) [[unlikely]] {
    return allocate_contended(request);
  }
  if (!worth_trying(request)) return 0;
  const Timeline::Target target = allocator_->timeline.target(request.stream, request.library);
  if (const Block* block = allocator_->reuse_recent(request, target)) [[likely]] {
    return block->place.address;
  }
  return allocate_anew(std::move(lock), request, target);
}

// The thread that has the lock may be waiting for the driver.
Address Heap::allocate_contended(const Request& request) {
  const Waiting waiting;
  Lock lock(lock_);
  return take_block(lock, request);
}

Address Heap::allocate_anew(Lock lock, const Request& request, Timeline::Target target) {
  const LateWaiting waiting;
  Lock dropped_before_the_gil_returns = std::move(lock);
  return take_new_block(dropped_before_the_gil_returns, request, target);
}

Address Heap::take_block(Lock& lock, const Request& request) {
  if (!worth_trying(request)) return 0;
  const Timeline::Target target = allocator_->timeline.target(request.stream, request.library);
  const Block* recent = allocator_->reuse_recent(request, target);
  return recent != nullptr ? recent->place.address : take_new_block(lock, request, target);
}

[[gnu::always_inline]] inline Address Heap::take_new_block(Lock& lock, const Request& request,
                                                           Timeline::Target target) {
  const bool journal_was_active = journal::active();
  const Stats& stats = allocator_->ledger.stats();
  const bool takes_turns = caches_by_stream(request.library) &&
                           stats.of(request.library).allocations < stats.allocations;
  const Block* block = nullptr;
  if ((takes_turns || request.library == Library::Numba) && request.nbytes > kLargestSmall &&
      request.effort != Effort::Reuse) {
    block = reuse_after_brief_wait(lock, request);
    if (block == nullptr) block = open_allocator().allocate(request);
  } else {
    block = allocator_->allocate_anew(request, target);
  }
  if (block == nullptr) block = allocate_at_limit(lock, request);
  if (block == nullptr) return 0;
  // It may have begun while the lock was dropped.
  if (journal::active() && !journal_was_active) adopt_into_journal(*block, block->place.address);
  return block->place.address;
}

Address Heap::allocate(const Request& request) {
  const Address address = try_allocate(request);
  if (address == 0 && request.nbytes > 0) [[unlikely]] {
    throw OutOfMemory(
        explain_shortage(request.nbytes, state_shortage(request.nbytes, request.ceiling)));
  }
  return address;
}

[[gnu::flatten]] FreedBlock Heap::try_free(Address address, bool stream_exists) noexcept {
  if (observed() || driver_.has_met_separate_context()) [[unlikely]] {
    return free_observed(address, stream_exists);
  }
  Lock lock(lock_);
  Block* block = allocator_ != nullptr ? allocator_->find_live(address) : nullptr;
  return block != nullptr ? free_block(lock, *block, stream_exists) : FreedBlock{};
}

void Heap::free(Address address, bool stream_exists) {
  if (try_free(address, stream_exists).requested > 0) return;
  if (address != 0 && !inherited() && !closed()) throw_no_block(address);
}

bool Heap::used_on(Address address, const StreamRef& stream) {
  if (stream.kind != StreamKind::Device) HostFunction::forbid("name a stream");
  Lock lock(lock_);
  Allocator& allocator = open_allocator();
  Block* block = find_live(address);
  if (block == nullptr) return false;
  // Here it matters which context's default stream is meant, also to a library that keeps one cache
  // for them all.
  const bool other_default =
      stream.kind != StreamKind::Device && stream.handle <= kLegacyStream &&
      stream.driver_or(driver_).streams().current_context() != Context::Primary;
  const auto [lane, graph] =
      allocator.timeline.target(stream, other_default ? Library::Buffers : block->library);
  Allocator::used_on(*block, *lane);
  if (graph != nullptr) Allocator::used_on(*block, *graph);
  if (block->state == Block::State::Lent) {
    lock.unlock();
    allocation_hook(driver_)->used_on(address, stream.driver_or(driver_), stream);
  }
  return true;
}

BlockPages Heap::find_pages(Address address,
                            const std::function<void(std::span<const Page>)>& use) {
  if (!stitching_) throw Error("A heap of plain segments has no pages to export.");
  const std::lock_guard guard(lock_);
  const Allocator& allocator = open_allocator();
  const Block* block = find_live(address);
  if (block == nullptr) throw_no_block(address);
  BlockPages found = pages_of(allocator, *block, address);
  if (use) use(found.pages);
  return found;
}

std::optional<Span> Heap::find_segment(Address address) {
  const std::lock_guard guard(lock_);
  const Allocator& allocator = open_allocator();
  const Block* block = find_live(address);
  if (block == nullptr) return std::nullopt;
  return segment_of(allocator, *block, address);
}

void Heap::introduce_stream(const StreamRef& lasting_stream) {
  const std::lock_guard guard(lock_);
  Allocator& allocator = open_allocator();
  allocator.tidy(*allocator.timeline.target(lasting_stream).lane);
}

void Heap::forget_stream(const Driver& driver, StreamHandle stream) noexcept {
  const std::lock_guard guard(lock_);
  if (allocator_ != nullptr) ignoring_errors([&] { allocator_->timeline.forget(driver, stream); });
}

void Heap::prepare_for_capture() {
  const std::lock_guard guard(lock_);
  if (allocator_ == nullptr || closing_) return;
  allocator_->catch_up(nullptr, Timeline::Reach::InsteadOfGrowth);
}

void Heap::set_outside_use(const OutsideUse& use, Library library) {
  const std::lock_guard guard(lock_);
  open_allocator().ledger.set_outside_use(library, use);
}

void Heap::observe_held(HeldObserver observer) {
  const std::lock_guard guard(lock_);
  Allocator& allocator = open_allocator();
  for (const Region& region : gpuheap::survey(allocator).regions) {
    observer(region.span, region.arena, true);
  }
  allocator.ledger.observe(std::move(observer));
}

void Heap::set_limit(const HeapOptions& options) {
  const std::lock_guard guard(lock_);
  limit_ = limit_of(options);
  open_allocator().ledger.set_limit(limit_);
}

void Heap::reset_peaks() {
  const std::lock_guard guard(lock_);
  open_allocator().ledger.reset_peaks();
}

Stats Heap::stats() {
  const std::lock_guard guard(lock_);
  return allocator_ != nullptr ? allocator_->ledger.stats() : final_stats_;
}

std::size_t Heap::limit() {
  const std::lock_guard guard(lock_);
  return limit_;
}

std::size_t Heap::held_for_others(Library library) {
  const std::lock_guard guard(lock_);
  return open_allocator().held_for_others(library);
}

std::size_t Heap::idle_bytes() {
  const std::lock_guard guard(lock_);
  const Allocator& allocator = open_allocator();
  const Ledger& ledger = allocator.ledger;
  return allocator.backing.held(Arena::Small) + allocator.backing.held(Arena::Large) -
         (ledger.stats().live_bytes - ledger.outside_use().live_bytes);
}

Heap::HeldApart Heap::held_apart() {
  const std::lock_guard guard(lock_);
  if (allocator_ == nullptr) return {};
  std::size_t committed = 0;
  for (const Span range : allocator_->private_ranges) {
    for (const Span stretch : allocator_->pages.committed(range)) committed += stretch.size();
  }
  return {committed, allocator_->ledger.outside_use()};
}

Survey Heap::survey() {
  const std::lock_guard guard(lock_);
  return gpuheap::survey(open_allocator());
}

void Heap::validate() {
  const std::lock_guard guard(lock_);
  gpuheap::validate(open_allocator());
}

bool Heap::closed() {
  const std::lock_guard guard(lock_);
  return allocator_ == nullptr || retired_;
}

void Heap::claim() {
  const std::lock_guard guard(lock_);
  open_allocator();
  ++claims_;
}

bool Heap::end_claim() noexcept {
  const std::lock_guard guard(lock_);
  return --claims_ == 0 && retired_;
}

// Another thread of the parent may have been in the middle of a call, so the old allocator cannot
// even be destroyed.
void Heap::restart_after_fork() {
  if (allocator_.release() != nullptr && !retired_) {
    allocator_ = std::make_unique<Allocator>(driver_, id_, limit_, stitching_, shared_);
  }
  std::ignore = loans_.release();
  ++forks_;
  closing_ = false;
  inspected_allocations_ = 0;
  promised_to_ = 0;
  abandoned_at_ = kForever;
  lock_.unlock();
}

void Heap::throw_closed() { throw InvalidArgument("The heap is closed."); }

std::size_t Heap::limit_of(const HeapOptions& options) const {
  if (options.limit_share >= 1) return options.limit;
  const double share = options.limit_share * static_cast<double>(driver_.info().total_bytes);
  return std::min(options.limit, static_cast<std::size_t>(share));
}

}  // namespace gpuheap
