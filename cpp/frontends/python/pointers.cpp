// The calls on plain integers.

#include "transfer/pointers.hpp"

#include "base/error.hpp"
#include "frontends/python/arguments.hpp"
#include "frontends/python/host_arrays.hpp"

namespace gpuheap::bindings {
namespace {

StreamHandle stream_for(Driver& device, nb::handle stream, nb::handle per_thread) {
  const bool own = static_cast<bool>(nb::bool_(per_thread));
  const StreamRef otherwise{resolve_default(kDefaultStream, own)};
  return resolve_default(to_stream_on(device, stream, otherwise).handle, own);
}

DeviceRows checked_range(nb::handle ptr, std::size_t count) {
  const Address address = to_address(ptr);
  return {device_of(address, count), {address, count}};
}

// Only Python's own integers are addresses: NumPy's have the buffer protocol, and so are data.
std::optional<Address> as_host_address(nb::handle end) {
  if (!PyLong_Check(end.ptr())) return std::nullopt;
  const Address address = to_address(end);
  if (address == 0) throw InvalidArgument("The host's side of the copy is a null pointer.");
  return address;
}

void require_room(const HostArray& array, std::size_t count) {
  if (count <= array.nbytes()) return;
  throw InvalidArgument("The copy of " + std::to_string(count) +
                        " bytes runs past the end of the host array, which has " +
                        std::to_string(array.nbytes()) + ".");
}

Address allocate(nb::handle nbytes, nb::handle device, nb::handle driver) {
  const std::size_t size = to_size(nbytes);
  const DriverKind kind = driver_or_default(driver);
  Driver& chosen = device.is_none() ? current_device(kind) : open_driver(kind, to_device(device));
  return allocate_pointer(chosen, size, kAnyStream);
}

void set_bytes(nb::handle ptr, nb::handle value, nb::handle count, nb::handle stream,
               nb::handle per_thread) {
  const std::uint8_t byte = to_byte(value);
  const std::size_t nbytes = to_size(count);
  if (nbytes == 0) return;
  const DeviceRows memory = checked_range(ptr, nbytes);
  fill(memory, byte, stream_for(memory.device, stream, per_thread));
}

void copy_to_device(nb::handle ptr, nb::handle source, nb::handle count, nb::handle stream,
                    nb::handle per_thread) {
  const std::size_t nbytes = to_size(count);
  if (nbytes == 0) return;
  const DeviceRows to = checked_range(ptr, nbytes);
  if (const std::optional<Address> from = as_host_address(source)) {
    upload(to, *from, stream_for(to.device, stream, per_thread));
    return;
  }
  const HostArray array(source, HostArray::Use::Read);
  require_room(array, nbytes);
  array.upload_to(to, stream_for(to.device, stream, per_thread));
}

void copy_to_host(nb::handle destination, nb::handle ptr, nb::handle count, nb::handle stream,
                  nb::handle per_thread) {
  const std::size_t nbytes = to_size(count);
  if (nbytes == 0) return;
  const DeviceRows from = checked_range(ptr, nbytes);
  if (const std::optional<Address> to = as_host_address(destination)) {
    return download(*to, from, stream_for(from.device, stream, per_thread));
  }
  const HostArray array(destination, HostArray::Use::Write);
  require_room(array, nbytes);
  array.download_from(from, stream_for(from.device, stream, per_thread));
}

}  // namespace

void bind_pointers(nb::module_& module) {
  const auto stream = "stream"_a = nb::none();
  const auto per_thread = "per_thread"_a = false;
  module.def("malloc", &allocate, "nbytes"_a.none(), nb::kw_only(), "device"_a = nb::none(),
             "driver"_a = nb::none(),
             "Return the address of a block of the shared heap that is ready for any stream.");
  module.def(
      "free", [](nb::handle ptr) { free_pointer(to_address(ptr), kAnyStream); }, "ptr"_a.none(),
      "Free a block of `malloc`. It is not reused until all the work queued so far is done.");
  module.def("memset", &set_bytes, "ptr"_a.none(), "value"_a.none(), "count"_a.none(), stream,
             per_thread, "Queue setting each of `count` bytes to `value`.");
  module.def("memcpy_to_device_async", &copy_to_device, "ptr"_a.none(), "source"_a.none(),
             "count"_a.none(), stream, per_thread,
             "Queue a copy from the host. Unless `source` is pinned, it may be changed at once.");
  module.def("memcpy_to_host", &copy_to_host, "destination"_a.none(), "ptr"_a.none(),
             "count"_a.none(), stream, per_thread,
             "Copy to the host, and wait until that is done.");
}

}  // namespace gpuheap::bindings
