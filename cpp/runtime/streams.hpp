#pragma once

// News of streams and captures, which every heap of the process must hear.

#include "heap/heap.hpp"

namespace gpuheap {

// The news that a capture is about to begin on the device.
std::shared_ptr<DeclaredCapture> declare_capture(
    Driver& driver, KnownCaptures::Source source = KnownCaptures::Source::Library);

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
