#pragma once

#include "base/error.hpp"
#include "frontends/python/allocation.hpp"

namespace gpuheap::bindings {

// What `Buffer` is in Python: an allocation, or a part of one.
struct Buffer {
  [[nodiscard]] const std::shared_ptr<Allocation>& live() const {
    if (allocation == nullptr) throw InvalidArgument("The buffer was freed.");
    return allocation;
  }

  [[nodiscard]] Rows with_padding() const {
    return nbytes == rows.size() ? rows : Rows{rows.address, nbytes};
  }

  std::shared_ptr<Allocation> allocation;  // Null once freed.
  Rows rows;
  std::size_t nbytes;  // With the padding after each row, if that is the buffer's too.
  bool pitched;
  int device;
  nb::object name;
  StreamHold stream_hold{allocation};
};

// Only these can be in a cycle. They have a type of their own, because an object of a type that the
// collector knows takes a seventh longer to make and drop.
struct BufferOnForeignStream : Buffer {};

template <class Type, class Make>
nb::object instance_from(Make make) {
  nb::object object = nb::inst_alloc(type_of<Type>());
  new (nb::inst_ptr<Type>(object)) Type{make()};
  nb::inst_mark_ready(object);
  return object;
}

// `make` returns a buffer of `allocation`, which is then built in place.
template <class Make>
nb::object to_python(const Allocation& allocation, Make make) {
  return allocation.has_foreign_stream() ? instance_from<BufferOnForeignStream>(make)
                                         : instance_from<Buffer>(make);
}

Buffer slice(const Buffer& buffer, nb::handle index);
void bind_buffer_copies(nb::class_<Buffer>& buffer_class);

}  // namespace gpuheap::bindings
