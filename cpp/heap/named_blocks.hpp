#pragma once

#include "heap/timeline.hpp"

namespace gpuheap {

// Blocks that a library has freed, and that a live graph may still name: they were live during its
// capture. The library would leave such memory in its cache for one stream, where replays go on
// using it. Here it stays mapped, and is given up in three steps:
//
// 1. It stays whole, and only a request of the same size on the same lane gets it.
// 2. It is opened to its lane, which splits and merges it, and from then on keeps all its memory.
// 3. It is let go, when the graphs die or the library itself would let it go.
class NamedBlocks {
 public:
  // `release` returns a block's memory to its lane.
  NamedBlocks(Driver& driver, Timeline& timeline, std::function<void(Block&)> release)
      : driver_(driver), timeline_(timeline), release_(std::move(release)) {}

  // False if no graph can name the block.
  bool keep(Block& freed) {
    if (!caches_by_stream(freed.library)) return false;
    const std::optional<Lifetime> lifetime = driver_.captures().named_at_free(freed.born);
    if (lifetime) add(freed, *lifetime);
    return lifetime.has_value();
  }
  Block* take_same(const Lane& lane, std::size_t size, std::size_t alignment);

  // These three return false if there was nothing to give up.
  bool open_best_fit(const Lane& lane, std::size_t size);
  bool open_all(const Lane& lane, std::size_t size);
  bool let_go(Library library, std::size_t smallest);
  void let_go_for_dead_graphs();

  [[nodiscard]] std::size_t count() const { return entries_.size(); }

 private:
  struct Entry {
    Block* block;
    Lifetime lifetime;
  };
  using Entries = std::multimap<std::pair<const Lane*, std::size_t>, Entry>;

  [[gnu::noinline]] void add(Block& freed, Lifetime lifetime);
  Entries::iterator smallest_of(const Lane& lane, std::size_t least, std::size_t most);
  Block& remove(Entries::iterator at);
  void open(Entries::iterator at);
  void release(Entries::iterator at);
  void reopen(Lane& lane);

  Driver& driver_;
  Timeline& timeline_;
  std::function<void(Block&)> release_;
  Entries entries_;
  std::uint64_t dead_graphs_seen_ = 0;
};

}  // namespace gpuheap
