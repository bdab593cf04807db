#pragma once

// The heaps of the process. They must all hear of a fork, and of a stream that is destroyed.

#include "heap/heap.hpp"

namespace gpuheap {

// Dropping the last reference never waits: if streams are busy, a thread closes the heap later.
std::shared_ptr<Heap> create_heap(Driver& driver, const HeapOptions& options);

// The one heap of a device that the libraries share. It lives as long as the process.
std::shared_ptr<Heap> shared_heap(Driver& driver);

// For the shared heaps, those that exist too. Throws if one of them would have to change its mode.
void configure_shared_heaps(const HeapOptions& options);

// Closes a heap without waiting: at once if its streams are done, else from a thread.
void close_when_done(const std::shared_ptr<Heap>& heap) noexcept;

// A library's word that it is about to begin a capture on the device.
std::shared_ptr<DeclaredCapture> declare_capture(Driver& driver);

void show_heaps_to_journal();

struct FoundAddress {
  Location location;
  Driver* driver = nullptr;
  Heap* shared_heap = nullptr;  // Null in a private heap, which may be gone at any time.
};

FoundAddress locate_in_any_heap(Address address);
// Whether an unknown address may be a block that stayed behind in the parent process.
bool heaps_were_inherited();

// A stream that heaps may fence at any time, because they are told before it is destroyed.
class OwnedStream {
 public:
  explicit OwnedStream(Heap& heap);
  OwnedStream(const OwnedStream&) = delete;
  OwnedStream& operator=(const OwnedStream&) = delete;
  ~OwnedStream();

  [[nodiscard]] Driver& driver() const { return driver_; }
  [[nodiscard]] StreamRef ref() const { return {handle_, StreamKind::Lasting, &driver_}; }

 private:
  Driver& driver_;
  StreamHandle handle_;
};

}  // namespace gpuheap
