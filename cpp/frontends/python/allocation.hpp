#pragma once

#include "frontends/python/bindings.hpp"

namespace gpuheap::bindings {

// A block and its stream. A buffer, its slices, its views and the copies under way share it, and
// the last of them frees the block. It is made and destroyed under the GIL.
class Allocation {
 public:
  // `stream` is the Python object behind the request's stream.
  Allocation(std::shared_ptr<Heap> heap, const Request& request, nb::handle stream);
  // Memory that `owner` keeps valid. Its stream is the default one.
  Allocation(std::shared_ptr<Heap> heap, Address address, nb::handle owner);
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation();

  [[nodiscard]] const std::shared_ptr<Heap>& heap() const { return heap_; }
  [[nodiscard]] Driver& driver() const { return heap_->driver(); }
  [[nodiscard]] Address address() const { return address_; }
  [[nodiscard]] const StreamRef& stream() const { return stream_; }
  [[nodiscard]] bool has_foreign_stream() const { return foreign_stream_.is_valid(); }

  // Throws if the heap was closed, or the block stayed behind in the parent process.
  void require_usable() const;
  void used_on(const StreamRef& stream) const;
  // Orders `stream` after the block's own, and implies `used_on`.
  void lend_to(const StreamRef& stream) const;
  // A stream of this thread's that is behind all the work on the block's own.
  [[nodiscard]] StreamHandle reachable_stream() const;

 private:
  friend class StreamHold;

  [[nodiscard]] bool foreign_stream_exists() const;

  std::shared_ptr<Heap> heap_;
  unsigned forks_ = heap_->forks();
  StreamRef stream_;
  Address address_;
  mutable std::uint64_t only_thread_ = 0;  // On a per-thread stream, until a second one comes.
  // Not our `Stream` object, whose failures may lead back here in a cycle that nobody can see.
  std::shared_ptr<OwnedStream> our_stream_;
  nb::object foreign_stream_;
  const void* reporter_ = nullptr;  // The hold that shows `foreign_stream_` to the collector.
  bool collected_ = false;
  nb::object owner_;
};

// A foreign stream object may refer to a buffer that was allocated on it, so Python's collector
// must see the way back. It expects one reference for each object that leads there, and several
// objects share an allocation. So each has a reference of its own, and one reports the allocation's
// too.
class StreamHold {
 public:
  explicit StreamHold(const std::shared_ptr<Allocation>& allocation) {
    if (!allocation->has_foreign_stream()) return;
    allocation_ = allocation;
    stream_ = allocation->foreign_stream_;
  }
  StreamHold(const StreamHold&) = default;
  StreamHold& operator=(const StreamHold&) = delete;
  ~StreamHold() { reset(); }

  [[nodiscard]] bool empty() const { return allocation_ == nullptr; }
  void reset() {
    if (empty()) return;
    if (allocation_->reporter_ == this) allocation_->reporter_ = nullptr;
    // Dropping them can run the collector, which must find this hold empty by then.
    const nb::object stream = std::move(stream_);
    const std::shared_ptr<Allocation> allocation = std::move(allocation_);
  }

  int traverse(visitproc visit, void* arg) const;
  void note_collection() const;

 private:
  std::shared_ptr<Allocation> allocation_;  // Null without a foreign stream object.
  nb::object stream_;
};

// The collector's slots for a bound type that has a `stream_hold`.
template <class Holder>
std::array<PyType_Slot, 3> collector_slots() {
  const traverseproc traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    return nb::inst_ready(self) ? nb::inst_ptr<Holder>(self)->stream_hold.traverse(visit, arg) : 0;
  };
  const destructor finalize = [](PyObject* self) {
    if (nb::inst_ready(self)) nb::inst_ptr<Holder>(self)->stream_hold.note_collection();
  };
  return {{{Py_tp_traverse, reinterpret_cast<void*>(traverse)},
           {Py_tp_finalize, reinterpret_cast<void*>(finalize)},
           {0, nullptr}}};
}

// Keeps an allocation's addresses valid, even if its heap is closed meanwhile.
class Claim {
 public:
  explicit Claim(std::shared_ptr<Allocation> allocation);
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim();

  const Allocation* operator->() const { return allocation_.get(); }

  StreamHold stream_hold;

 private:
  std::shared_ptr<Allocation> allocation_;
};

}  // namespace gpuheap::bindings
