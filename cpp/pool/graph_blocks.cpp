#include "pool/graph_blocks.hpp"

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

void GraphBlocks::add(Block& freed, Lifetime lifetime) {
  entries_.emplace(Key{freed.cache, freed.size, freed.serial}, Entry{&freed, lifetime});
  freed.state = Block::State::Named;
  freed.cache->named_bytes += freed.size;
  freed.used_on.clear();
  if (freed.cache->recent == &freed) freed.cache->recent = nullptr;
}

// A few blocks are cheap to keep whole. Beyond that, a cache uses them before the heap grows, or
// work beside a capture would hold the sum of its temporaries.
bool GraphBlocks::open_best_fit(const StreamCache& cache, std::size_t size) {
  constexpr std::size_t kCheapToKeep = 64 * MiB;
  if (cache.named_bytes <= kCheapToKeep) return false;
  const auto fit = smallest_of(cache, size, largest_alike(size));
  if (fit == entries_.end()) return false;
  open(fit);
  return true;
}

bool GraphBlocks::open_all(const StreamCache& cache, std::size_t size) {
  const std::size_t before = count();
  const auto next = [&] { return smallest_of(cache, smallest_alike(size), largest_alike(size)); };
  for (auto each = next(); each != entries_.end(); each = next()) open(each);
  return count() < before;
}

bool GraphBlocks::let_go(Library library, std::size_t smallest) {
  bool any = false;
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto each = next++;
    if (each->second.block->library != library || each->second.block->size < smallest) continue;
    release(each);
    any = true;
  }
  for (StreamState* stream : timeline_.streams()) {
    if (stream->owner != library || !stream->named_by_graphs) continue;
    reopen(*stream);
    any = true;
  }
  return any;
}

void GraphBlocks::let_go_for_dead_graphs() {
  const auto held = [](const StreamState* stream) { return stream->named_by_graphs.has_value(); };
  if (entries_.empty() && std::ranges::none_of(timeline_.streams(), held)) return;
  KnownCaptures& captures = driver_.captures();
  const std::uint64_t dead = captures.count_dead_graphs();
  if (std::exchange(dead_graphs_seen_, dead) == dead) return;

  for (auto next = entries_.begin(); next != entries_.end();) {
    if (const auto each = next++; !captures.may_name(each->second.lifetime)) release(each);
  }
  for (StreamState* stream : timeline_.streams()) {
    if (stream->named_by_graphs && !captures.may_name(*stream->named_by_graphs)) reopen(*stream);
  }
}

// A block that was made during a capture lies on the device's cache, whose requests are anybody's.
GraphBlocks::Entries::iterator GraphBlocks::smallest_of(const StreamCache& cache, std::size_t least,
                                                        std::size_t most) {
  if (cache.named_bytes == 0 || !caches_by_stream(cache.stream.owner)) return entries_.end();
  const auto found = entries_.lower_bound({&cache, least, 0});
  const bool fits =
      found != entries_.end() && found->first.cache == &cache && found->first.size <= most;
  return fits ? found : entries_.end();
}

Block& GraphBlocks::remove(Entries::iterator at) {
  Block& block = *at->second.block;
  entries_.erase(at);
  block.cache->named_bytes -= block.size;
  return block;
}

void GraphBlocks::open(Entries::iterator at) {
  const auto [block, lifetime] = at->second;
  StreamState& stream = block->cache->stream;
  const Lifetime before = stream.named_by_graphs.value_or(lifetime);
  stream.named_by_graphs = {std::min(before.born, lifetime.born),
                            std::max(before.freed, lifetime.freed)};
  stream.closed_until = kForever;
  release(at);
}

// These two count as the free, because replays may have been queued since the program freed.

void GraphBlocks::release(Entries::iterator at) {
  Block& block = remove(at);
  block.freed_at = timeline_.now();
  block.born = ~Era{0};
  release_(block);
}

void GraphBlocks::reopen(StreamState& stream) {
  stream.named_by_graphs.reset();
  stream.closed_until = stream.last_free = timeline_.now();
}

}  // namespace gpuheap
