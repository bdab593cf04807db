// gpuheap's side of scale.py, on the default driver.

#include <deque>

#include "driver/choice.hpp"
#include "runtime/runtime.hpp"
#include "runtime/streams.hpp"
#include "scale.hpp"

namespace {

using namespace gpuheap;  // NOLINT(google-build-using-namespace)

class OurAllocator {
 public:
  OurAllocator() {
    for (int thread = 0; thread < scale::kMostThreads; ++thread) streams_.emplace_back(*heap_);
  }

  void* allocate(std::size_t nbytes, int thread) {
    constexpr std::size_t kAlignmentOfPyTorch = 512;
    return pointer_to(heap_->allocate({nbytes, streams_[thread].ref(), kAlignmentOfPyTorch}));
  }
  void free(void* ptr) { heap_->try_free(address_of(ptr)); }
  std::size_t held() { return heap_->stats().held_bytes; }

 private:
  std::shared_ptr<Heap> heap_ = runtime().create_heap(open_driver(default_driver(), 0), {});
  std::deque<OwnedStream> streams_;
};

}  // namespace

extern "C" void with_live_blocks(std::size_t count, scale::PerBlock* result) {
  OurAllocator allocator;
  *result = scale::with_live_blocks(allocator, count);
}

extern "C" double nanoseconds_a_pair(int threads) {
  static auto& warm = *new OurAllocator;
  return scale::nanoseconds_a_pair(warm, threads);
}
