#pragma once

#include <map>
#include <set>
#include <vector>

#include "base/library.hpp"
#include "driver/driver.hpp"

namespace gpuheap {

// The segments that may serve a request. PyTorch and CuPy give a freed block only to their own
// requests of the same power of two, and a copy or a graph that they have not heard of may lean on
// that. gpuheap's own blocks have two shelves, so that small ones pin no large segment.
struct Shelf {
  Library library = Library::Buffers;
  std::size_t largest = 0;

  auto operator<=>(const Shelf&) const = default;
};

struct Piece {
  enum class State : std::uint8_t {
    Free,
    Live,
    Freed,  // Not yet merged: transfers still use it, or it is kept whole for the next request.
  };

  Span span;
  Span segment;
  Shelf shelf;
  State state = State::Free;
  std::size_t requested = 0;
  std::vector<std::shared_ptr<Fence>> users;
  Driver* unfenced_user = nullptr;  // A device whose default stream may use it too.
};

// Segments of pinned memory, each tiled by pieces: best fit with coalescing. This is bookkeeping
// only. A piece keeps its place in memory until it is given back.
class Pieces {
 public:
  void add_segment(Span segment, Shelf shelf);
  std::optional<Span> idle_segment(Shelf shelf);  // One that holds no block.
  void remove_segment(Span idle);
  [[nodiscard]] std::vector<Shelf> shelves() const;
  // Leaves out scraps, such as what rounding a segment up to whole pages leaves at its end.
  std::size_t usable_free_bytes(Shelf shelf);

  Piece* take(std::size_t size, std::size_t alignment, Shelf shelf);  // Null if nothing fits.
  void give_back(Piece& piece);
  Piece* containing(Address address);

 private:
  using SizeIndex = std::set<std::pair<std::size_t, Address>>;

  SizeIndex& free_pieces(Shelf shelf) { return free_[shelf]; }
  void add_free(Span span, Span segment, Shelf shelf);

  std::map<Address, Piece> pieces_;
  std::map<Shelf, SizeIndex> free_;
};

}  // namespace gpuheap
