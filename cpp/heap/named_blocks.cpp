#include "heap/named_blocks.hpp"

namespace gpuheap {
namespace {

// As in PyTorch, small and large blocks do not serve each other's requests.
std::size_t smallest_alike(std::size_t size) {
  return size <= kLargestSmall ? 0 : kLargestSmall + 1;
}
std::size_t largest_alike(std::size_t size) {
  return size <= kLargestSmall ? kLargestSmall : kUnlimited;
}

}  // namespace

void NamedBlocks::add(Block& freed, Lifetime lifetime) {
  entries_.emplace(std::pair(freed.lane, freed.size), Entry{&freed, lifetime});
  freed.state = Block::State::Named;
  freed.lane->named_bytes += freed.size;
  freed.used_on.clear();
  if (freed.lane->recent == &freed) freed.lane->recent = nullptr;
}

Block* NamedBlocks::take_same(const Lane& lane, std::size_t size, std::size_t alignment) {
  const auto same = smallest_of(lane, size, size);
  if (same == entries_.end() || same->second.block->place.address % alignment != 0) return nullptr;
  return &remove(same);
}

// A few blocks are cheap to keep whole. Beyond that, a lane uses them before the heap grows, or
// work beside a capture would hold the sum of its temporaries.
bool NamedBlocks::open_best_fit(const Lane& lane, std::size_t size) {
  constexpr std::size_t kCheapToKeep = 64 * MiB;
  if (lane.named_bytes <= kCheapToKeep) return false;
  const auto fit = smallest_of(lane, size, largest_alike(size));
  if (fit == entries_.end()) return false;
  open(fit);
  return true;
}

bool NamedBlocks::open_all(const Lane& lane, std::size_t size) {
  const std::size_t before = count();
  const auto next = [&] { return smallest_of(lane, smallest_alike(size), largest_alike(size)); };
  for (auto each = next(); each != entries_.end(); each = next()) open(each);
  return count() < before;
}

bool NamedBlocks::let_go(Library library, std::size_t smallest) {
  bool any = false;
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto each = next++;
    if (each->second.block->library != library || each->second.block->size < smallest) continue;
    release(each);
    any = true;
  }
  for (Lane* lane : timeline_.lanes()) {
    if (lane->owner != library || !lane->named_by_graphs) continue;
    reopen(*lane);
    any = true;
  }
  return any;
}

void NamedBlocks::let_go_for_dead_graphs() {
  const auto held = [](const Lane* lane) { return lane->named_by_graphs.has_value(); };
  if (entries_.empty() && std::ranges::none_of(timeline_.lanes(), held)) return;
  KnownCaptures& captures = driver_.captures();
  const std::uint64_t dead = captures.count_dead_graphs();
  if (std::exchange(dead_graphs_seen_, dead) == dead) return;

  for (auto next = entries_.begin(); next != entries_.end();) {
    if (const auto each = next++; !captures.may_name(each->second.lifetime)) release(each);
  }
  for (Lane* lane : timeline_.lanes()) {
    if (lane->named_by_graphs && !captures.may_name(*lane->named_by_graphs)) reopen(*lane);
  }
}

// A block that was made during a capture lies on the device's lane, whose requests are anybody's.
NamedBlocks::Entries::iterator NamedBlocks::smallest_of(const Lane& lane, std::size_t least,
                                                        std::size_t most) {
  if (lane.named_bytes == 0 || !caches_by_stream(lane.owner)) return entries_.end();
  const auto found = entries_.lower_bound({&lane, least});
  const bool fits =
      found != entries_.end() && found->first.first == &lane && found->first.second <= most;
  return fits ? found : entries_.end();
}

Block& NamedBlocks::remove(Entries::iterator at) {
  Block& block = *at->second.block;
  entries_.erase(at);
  block.lane->named_bytes -= block.size;
  return block;
}

void NamedBlocks::open(Entries::iterator at) {
  const auto [block, lifetime] = at->second;
  Lane& lane = *block->lane;
  const Lifetime before = lane.named_by_graphs.value_or(lifetime);
  lane.named_by_graphs = {std::min(before.born, lifetime.born),
                          std::max(before.freed, lifetime.freed)};
  lane.closed_until = kForever;
  release(at);
}

// These two are the real free, because replays may have been queued since the program's.

void NamedBlocks::release(Entries::iterator at) {
  Block& block = remove(at);
  block.freed_at = timeline_.now();
  block.born = ~Era{0};
  release_(block);
}

void NamedBlocks::reopen(Lane& lane) {
  lane.named_by_graphs.reset();
  lane.closed_until = lane.last_free = timeline_.now();
}

}  // namespace gpuheap
