#pragma once

#include <atomic>
#include <set>
#include <string>
#include <unordered_map>

#include "record/stacks.hpp"

namespace gpuheap {

// `Op` in gpuheap/trace/schema.py, and after those what only a ring holds.
enum class Op : std::uint8_t {
  Alloc,
  Free,
  Live,
  Upload,
  Download,
  Copy,
  Fill,
  AllocPinned,
  FreePinned,
  Heap,
  Held,
  Step,
  OutOfMemory,
  End,
  Frame,               // `block` is the parent, `address` the file's text, and `nbytes` the line.
  ForgetTexts = 0xFE,  // Their numbers are used again from here on.
  Text = 0xFF,         // The row begins with `heap` more bytes of the text numbered `text`.
};

// gpuheap/_recording/writer/ring.py reads this layout.
struct Row {
  std::int64_t time_ns = 0;
  std::uint64_t block = 0;
  std::uint64_t address = 0;
  std::uint64_t nbytes = 0;
  std::uint64_t stream = 0;
  StackId stack = kNoStack;
  std::uint32_t text = 0;
  std::uint32_t heap = 0;
  std::int16_t device = 0;
  Op op = Op::Alloc;
  std::uint8_t library = 0;
  std::uint64_t by_collector = 0;
};

std::int64_t now_ns();

// Rows on their way to the process that writes the trace, in memory that both have mapped. So a row
// costs the job a store, and what it has stored survives its death. Not thread-safe.
class Ring {
 public:
  // `folder` is the writer's. Throws if the ring cannot be made, or the writer not reached.
  explicit Ring(std::string folder);
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  ~Ring();

  // Defines the row's stack and `name` first, if need be. It waits while the ring is full.
  void append(Row row, const std::string* name);
  // False the first time.
  bool knows_heap(std::uint32_t heap) { return !heaps_.insert(heap).second; }
  // Once the writer has given up or is gone, rows are dropped.
  [[nodiscard]] bool stopped() const { return stopped_; }

 private:
  struct Header;

  void open();
  void push(const Row& row);
  void find_room();
  void wait_for_room();
  void give_up(const char* cause);
  void define_stacks_up_to(StackId stack, std::int64_t time_ns);
  void make_room_for_texts();
  std::uint32_t number_of(const std::string& text);

  std::string folder_;
  Header* header_ = nullptr;
  Row* rows_ = nullptr;
  std::size_t row_mask_ = 0;  // One less than the rows that fit, which are a power of two.
  std::uint64_t written_ = 0;
  std::uint64_t room_ends_at_ = 0;
  bool stopped_ = false;
  StackId stacks_defined_ = 0;
  std::unordered_map<std::string, std::uint32_t> texts_;
  std::set<std::uint32_t> heaps_;
};

}  // namespace gpuheap
