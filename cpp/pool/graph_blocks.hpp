#pragma once

#include "pool/records.hpp"

namespace gpuheap {

// Blocks that a library has freed, and that a live graph may still name: they were live during its
// capture. The library would leave such memory in its cache for one stream, where replays go on
// using it. Here it stays mapped, and is given up in three steps:
//
// 1. It stays whole, and only a request of the same size on the same stream gets it.
// 2. It is opened to its cache, which splits and merges it, and from then on keeps all its memory.
// 3. It is let go, when the graphs die or the library itself would let it go.
class GraphBlocks {
 public:
  // `release` returns a block's memory to its cache.
  GraphBlocks(Driver& driver, Timeline& timeline, std::function<void(Block&)> release)
      : driver_(driver), timeline_(timeline), release_(std::move(release)) {}

  // False if no graph can name the block.
  bool keep(Block& freed) {
    if (!caches_by_stream(freed.library)) return false;
    const std::optional<Lifetime> lifetime = driver_.captures().named_at_free(freed.born);
    if (lifetime) add(freed, *lifetime);
    return lifetime.has_value();
  }
  bool has_same(const StreamCache& cache, std::size_t size) {
    return cache.named_bytes > 0 && smallest_of(cache, size, size) != entries_.end();
  }
  // Of equal blocks the one that was placed first goes first, as in a library's cache. A program
  // that makes its inputs anew in the same order then finds each where the graph reads it.
  Block* take_same(const StreamCache& cache, std::size_t size, std::size_t alignment) {
    if (cache.named_bytes == 0) return nullptr;
    const auto same = smallest_of(cache, size, size);
    const bool suits = same != entries_.end() && same->second.block->address % alignment == 0;
    return suits ? &remove(same) : nullptr;
  }

  // These three return false if there was nothing to give up.
  bool open_best_fit(const StreamCache& cache, std::size_t size);
  bool open_all(const StreamCache& cache, std::size_t size);
  bool let_go(Library library, std::size_t smallest);
  void let_go_for_dead_graphs();

  [[nodiscard]] std::size_t count() const { return entries_.size(); }

 private:
  struct Key {
    const StreamCache* cache;
    std::size_t size;
    std::uint64_t serial;
    auto operator<=>(const Key&) const = default;
  };
  struct Entry {
    Block* block;
    Lifetime lifetime;
  };
  using Entries = std::map<Key, Entry>;

  [[gnu::noinline]] void add(Block& freed, Lifetime lifetime);
  [[gnu::noinline]] Entries::iterator smallest_of(const StreamCache& cache, std::size_t least,
                                                  std::size_t most);
  Block& remove(Entries::iterator at);
  void open(Entries::iterator at);
  void release(Entries::iterator at);
  void reopen(StreamState& stream);

  Driver& driver_;
  Timeline& timeline_;
  std::function<void(Block&)> release_;
  Entries entries_;
  std::uint64_t dead_graphs_seen_ = 0;
};

}  // namespace gpuheap
