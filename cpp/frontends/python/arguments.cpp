#include "frontends/python/arguments.hpp"

#include "base/error.hpp"
#include "transfer/ordering.hpp"

namespace gpuheap::bindings {
namespace {

[[noreturn]] void refuse(const char* rule, nb::handle argument) {
  throw InvalidArgument(std::string(rule) + ", not " + nb::repr(argument).c_str() + ".");
}

template <class Integer>
Integer to_integer(nb::handle number, const char* rule) {
  Integer value = 0;
  if (PyBool_Check(number.ptr()) || PyIndex_Check(number.ptr()) == 0 ||
      !nb::try_cast(number, value)) {
    refuse(rule, number);
  }
  return value;
}

StreamHandle to_handle(nb::handle number) {
  return to_integer<StreamHandle>(
      number, "A stream is None, a handle, or a stream or event of gpuheap or a CUDA library");
}

void require_same_driver(const Driver& theirs, const Driver& device, const char* what) {
  if (theirs.name() == device.name()) return;
  throw InvalidArgument("A " + std::string(theirs.name()) + " " + what + " cannot be used with a " +
                        std::string(device.name()) + " heap.");
}

// Stands for an event that was never recorded, which CUDA counts as done.
class Passed final : public Fence {
 public:
  bool passed() override { return true; }
};

}  // namespace

std::size_t parse_size(nb::handle size) {
  return nb::cast<std::size_t>(
      nb::module_::import_("gpuheap._base.sizes").attr("parse_size")(size));
}

Address to_address(nb::handle pointer) {
  return to_integer<Address>(pointer, "A pointer is an integer from 0 to 2**64 - 1");
}

int to_device(nb::handle number) { return to_integer<int>(number, "A device is a number"); }

std::uint8_t to_byte(nb::handle value) {
  return to_integer<std::uint8_t>(value, "A fill sets every byte to an integer from 0 to 255");
}

std::optional<DriverKind> to_driver(nb::handle name) {
  if (name.is_none()) return std::nullopt;
  if (!PyUnicode_Check(name.ptr())) refuse("A driver is 'cuda' or 'host'", name);
  return driver_kind(nb::str(name).c_str());
}

StreamOrEvent to_stream_or_event(Driver& device, nb::handle argument) {
  if (argument.is_none()) return {};
  if (const Stream* stream = instance_of<Stream>(argument)) {
    const OwnedStream& ours = *stream->owned;
    require_same_driver(ours.driver(), device, "stream");
    return {ours.ref()};
  }
  if (PyLong_Check(argument.ptr())) return {{to_handle(argument)}};
  if (const StreamEvent* ours = instance_of<StreamEvent>(argument)) {
    require_same_driver(*ours->driver, device, "event");
    return {{}, ours->fence};
  }
  if (nb::hasattr(argument, "__cuda_stream__")) {
    return {{to_handle(argument.attr("__cuda_stream__")()[1])}};
  }
  const nb::object found =
      nb::module_::import_("gpuheap._memory.foreign").attr("identify")(argument);
  const StreamHandle handle = to_handle(found[1]);
  if (!nb::cast<bool>(found[0])) return {{handle}};
  return {{}, handle != 0 ? device.streams().borrow_event(handle) : std::make_shared<Passed>()};
}

StreamRef to_stream(Driver& device, nb::handle argument, const StreamRef& otherwise) {
  if (argument.is_none()) return otherwise;
  const auto [stream, event] = to_stream_or_event(device, argument);
  if (event == nullptr) return stream;
  HostFunction::forbid("wait for an event");
  const Waiting waiting;
  wait_for_event(device, otherwise.handle, event);
  return otherwise;
}

StreamRef to_stream_on(Driver& device, nb::handle argument, const StreamRef& otherwise) {
  const StreamRef stream = to_stream(device, argument, otherwise);
  if (&stream.driver_or(device) == &device) return stream;
  throw InvalidArgument("The stream belongs to device " + std::to_string(stream.driver->device()) +
                        ", and the heap to device " + std::to_string(device.device()) + ".");
}

}  // namespace gpuheap::bindings
