#pragma once

// Reading Python's arguments. Each throws an error that says what was wrong with one.

#include "driver/choice.hpp"
#include "frontends/python/bindings.hpp"

namespace gpuheap::bindings {

std::size_t parse_size(nb::handle size);

// Anything but a plain integer in range goes to Python, which reads it or says what is wrong.
inline std::size_t to_size(nb::handle size) {
  if (PyLong_CheckExact(size.ptr())) [[likely]] {
    int overflow = 0;
    const long value = PyLong_AsLongAndOverflow(size.ptr(), &overflow);
    if (value >= 0) return value;
  }
  return parse_size(size);
}

Address to_address(nb::handle pointer);
int to_device(nb::handle number);
std::uint8_t to_byte(nb::handle value);
std::optional<DriverKind> to_driver(nb::handle name);  // Empty for `None`.
inline DriverKind driver_or_default(nb::handle name) {
  const std::optional<DriverKind> named = name.is_none() ? std::nullopt : to_driver(name);
  return named ? *named : default_driver();
}

struct StreamOrEvent {
  StreamRef stream;
  std::shared_ptr<Fence> event;  // Null for a stream.
};

// `None`, a handle, or a stream or event of ours or of another library.
StreamOrEvent to_stream_or_event(Driver& device, nb::handle argument);
// `None` gives `otherwise`. So does an event, and that stream is made to wait for it.
StreamRef to_stream(Driver& device, nb::handle argument, const StreamRef& otherwise = {});
// The same for work on the memory of `device`, which a stream of another device cannot do.
StreamRef to_stream_on(Driver& device, nb::handle argument, const StreamRef& otherwise = {});

}  // namespace gpuheap::bindings
