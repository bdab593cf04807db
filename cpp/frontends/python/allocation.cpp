#include "frontends/python/allocation.hpp"

#include "base/error.hpp"
#include "heap/closing.hpp"
#include "transfer/ordering.hpp"

namespace gpuheap::bindings {

// Another library's stream exists for as long as its object is held. A bare handle promises
// nothing.
Allocation::Allocation(std::shared_ptr<Heap> heap, const Request& request, nb::handle stream)
    : heap_(std::move(heap)), stream_(request.stream), address_(heap_->allocate(request)) {
  if (stream_.handle == kPerThreadStream) only_thread_ = this_threads_number();
  if (stream_.handle <= kPerThreadStream) return;
  if (stream_.kind == StreamKind::Lasting) {
    our_stream_ = nb::inst_ptr<Stream>(stream)->owned;
  } else if (PyIndex_Check(stream.ptr()) == 0) {
    foreign_stream_ = nb::borrow(stream);
  }
}

Allocation::Allocation(std::shared_ptr<Heap> heap, Address address, nb::handle owner)
    : heap_(std::move(heap)), address_(address), owner_(nb::borrow(owner)) {}

Allocation::~Allocation() {
  if (!owner_.is_valid()) heap_->try_free(address_, foreign_stream_exists());
}

// The collector finalizes the objects of a cycle in any order, and that may destroy the stream.
bool Allocation::foreign_stream_exists() const {
  return foreign_stream_.is_valid() && !collected_ &&
         PyObject_GC_IsFinalized(foreign_stream_.ptr()) == 0;
}

void Allocation::require_usable() const {
  if (heap_->closed()) throw InvalidArgument("The buffer's heap was closed.");
  if (heap_->forks() != forks_) {
    throw InvalidArgument("The buffer belongs to the process that this one was forked from.");
  }
}

void Allocation::used_on(const StreamRef& stream) const { heap_->used_on(address_, stream); }

void Allocation::lend_to(const StreamRef& stream) const {
  if (!order_after(stream.driver_or(driver()), stream.handle, driver(), reachable_stream())) {
    throw InvalidArgument(
        "The buffer's stream is capturing a graph, and the stream of this call is no part of it.");
  }
  used_on(stream);
}

// Another thread's own stream cannot be named. So once a block has been used by two, the stream of
// each follows the whole device.
StreamHandle Allocation::reachable_stream() const {
  if (stream_.handle == kPerThreadStream && only_thread_ != this_threads_number()) {
    only_thread_ = 0;
    order_after_device(driver(), kPerThreadStream);
  }
  return stream_.handle;
}

int StreamHold::traverse(visitproc visit, void* arg) const {
  if (empty()) return 0;
  if (allocation_->reporter_ == nullptr) allocation_->reporter_ = this;
  if (allocation_->reporter_ == this) Py_VISIT(allocation_->foreign_stream_.ptr());
  Py_VISIT(stream_.ptr());
  return 0;
}

void StreamHold::note_collection() const {
  if (!empty()) allocation_->collected_ = true;
}

Claim::Claim(std::shared_ptr<Allocation> allocation)
    : stream_hold(allocation), allocation_(std::move(allocation)) {
  allocation_->require_usable();
  begin_claim(*allocation_->heap());
}

Claim::~Claim() {
  if (end_claim(*allocation_->heap())) close_when_done(allocation_->heap());
}

}  // namespace gpuheap::bindings
