#include "heap/loans.hpp"

#include "base/error.hpp"
#include "driver/choice.hpp"

namespace gpuheap {
namespace {

// A block must end at the guard as nearly as can be, so it gets only the alignment that its
// elements need. The alignments that are defaults are taken for no demand.
std::size_t guarded_alignment(const Request& request, const Driver& driver) {
  constexpr std::size_t kWidestLoad = 16;
  if (request.library == Library::Buffers && request.alignment > kMinAlignment) {
    return request.alignment;
  }
  const bool on_host = kind_of(driver) == DriverKind::Host;
  return on_host ? std::min(kWidestLoad, alignment_of(request.nbytes)) : kWidestLoad;
}

Layout in_slot(Span slot, const Request& request, GuardMode guard_mode, const Driver& driver) {
  const Address begin =
      guard_mode == GuardMode::GuardBefore
          ? slot.begin
          : round_down(slot.end - request.nbytes, guarded_alignment(request, driver));
  const Span span{begin, begin + request.nbytes};
  const Span room{std::max(span.begin - kRedZone, slot.begin),
                  std::min(span.end + kRedZone, slot.end)};
  return {span, room, guard_mode, slot.size()};
}

}  // namespace

std::optional<Layout> Loans::lend(const Request& request, GuardMode guard_mode, Address outside) {
  const auto [lane, graph] = allocator_.timeline.target(request.stream, request.library);
  const std::size_t lead = std::max(kRedZone, request.alignment);
  const std::size_t padded = block_size(lead + request.nbytes + kRedZone, request.alignment);
  if (graph != nullptr || padded > allocator_.ledger.budget(kUnlimited) ||
      !allocator_.ledger.below_ceiling(request)) {
    return std::nullopt;
  }

  ++lane->references;  // Or the search could retire it.
  const Rollback let_go([&, lane = lane] { --lane->references; });
  Request search = request;
  if (guard_mode != GuardMode::RedZones) search.alignment = kMinAlignment;
  Block* block = allocator_.create_block(search, allocator_.timeline.device_lane(),
                                         guard_mode == GuardMode::RedZones ? padded : kMinAlignment,
                                         /*graph=*/nullptr);
  if (block == nullptr) return std::nullopt;
  drop_lanes(*block);
  Rollback destroy([&] { allocator_.destroy_block(*block); });

  Entry entry{.block = block};
  if (guard_mode == GuardMode::RedZones) {
    const Address begin = block->place.address;
    entry.loan = {{begin + lead, begin + lead + request.nbytes}, {begin, begin + padded}};
    entry.loan.footprint = padded;
  } else if (guard_mode == GuardMode::Outside) {
    entry.loan = {
        {outside, outside + request.nbytes}, {outside, outside + request.nbytes}, guard_mode};
  } else if (const std::optional<Span> slot = slots_.take(request)) {
    entry.slot = *slot;
    entry.loan = in_slot(*slot, request, guard_mode, allocator_.driver);
  } else {
    return std::nullopt;
  }
  destroy.dismiss();
  entry.loan.poisoned = take_poison(entry);

  hand_out(*block, *lane, request);
  loans_.emplace(entry.loan.room.begin, entry);
  blocks_.insert(entry.loan.span.begin, *block);
  return entry.loan;
}

bool Loans::renew(Address address, const Request& request) {
  allocator_.tidy(allocator_.timeline.device_lane());
  const auto [lane, graph] = allocator_.timeline.target(request.stream, request.library);
  if (graph != nullptr || (address & (request.alignment - 1)) != 0) return false;
  Block& block = *blocks_.find(address);
  drop_lanes(block);
  hand_out(block, *lane, request);
  return true;
}

void Loans::hand_out(Block& block, Lane& lane, const Request& request) {
  Allocator::used_on(block, lane);
  block.state = Block::State::Lent;
  block.requested = request.nbytes;
  block.library = request.library;
  allocator_.ledger.allocated(block);
}

bool Loans::retire(Block& block, bool stream_exists) noexcept {
  allocator_.ledger.freed(block);
  block.state = Block::State::Quarantined;
  // `stream_exists` speaks of the block's own lane.
  Lane* device = std::exchange(block.lane, block.used_on.front());
  allocator_.join_open_captures(block, stream_exists);
  block.lane = device;
  return std::ranges::any_of(block.used_on,
                             [](const Lane* lane) { return lane->kind == StreamKind::Graph; });
}

void Loans::end(Address address, Release ending) {
  const Entry* found = around(address);
  if (found == nullptr) return;
  const Entry entry = loans_.extract(found->loan.room.begin).mapped();
  blocks_.erase(entry.loan.span.begin);
  // With no way to learn when its streams are done, a slot stays as it is until the heap closes.
  if (ending == Release::InOrder) return free_in_order(*entry.block);
  if (ending == Release::Poisoned && shows_its_homes(entry)) {
    for (const Span home : homes_of(entry)) poisoned_.add(home);
  }
  if (entry.slot.size() > 0) slots_.give_back(entry.slot);
  drop_lanes(*entry.block);
  allocator_.destroy_block(*entry.block);
}

// On its own lane, its library's rules hold for it. A slab's slot cannot change lanes, and is
// parked.
void Loans::free_in_order(Block& block) {
  if (Lane* own = block.used_on.front();
      block.place.slab == nullptr && own->kind != StreamKind::Device) {
    block.used_on.erase(block.used_on.begin());
    --std::exchange(block.lane, own)->references;
  }
  block.freed_at = allocator_.timeline.now();
  block.used_on.empty() ? allocator_.destroy_block(block) : allocator_.park(block);
}

void Loans::drop_lanes(Block& block) {
  for (Lane* lane : block.used_on) --lane->references;
  block.used_on.clear();
}

std::vector<Span> Loans::homes_of(const Entry& entry) const {
  const Place& place = entry.block->place;
  if (entry.loan.guard_mode != GuardMode::RedZones || place.view == nullptr)
    return {entry.loan.room};
  std::vector<Span> homes;
  for (const Extent* piece = place.pieces; piece != nullptr; piece = piece->next_piece) {
    homes.push_back(piece->span);
  }
  return homes;
}

// A view on the host driver may be memory of its own: see `HostMemory::keep_pages_private`.
bool Loans::shows_its_homes(const Entry& entry) const {
  return entry.block->place.view == nullptr || kind_of(allocator_.driver) == DriverKind::Cuda;
}

bool Loans::take_poison(const Entry& entry) {
  // New pages may stand where poisoned ones were given back.
  const std::uint64_t shrinks = allocator_.ledger.shrinks();
  if (std::exchange(shrinks_seen_, shrinks) != shrinks) forget_poison();
  bool all = shows_its_homes(entry);
  for (const Span home : homes_of(entry)) all = poisoned_.remove(home) && all;
  return all;
}

const Loans::Entry* Loans::around(Address address) const {
  const auto after = loans_.upper_bound(address);
  if (after == loans_.begin()) return nullptr;
  const Entry& entry = std::prev(after)->second;
  return entry.loan.room.contains(address) ? &entry : nullptr;
}

Block* Loans::find_live(Address address) const {
  Block* block = blocks_.find(address);
  return block != nullptr && block->state == Block::State::Lent ? block : nullptr;
}

}  // namespace gpuheap
