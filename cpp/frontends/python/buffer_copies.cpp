// A buffer's slices, fills and copies. A fill or a copy holds a claim, because it drops the GIL,
// and another thread may then free the buffer or close its heap.

#include "frontends/python/arguments.hpp"
#include "frontends/python/buffer.hpp"
#include "frontends/python/host_arrays.hpp"
#include "frontends/python/interrupts.hpp"
#include "transfer/ordering.hpp"

namespace gpuheap::bindings {
namespace {

// Python would cut a slice short at the end. Here that would hide a wrong size.
Span range_of(nb::handle index, std::size_t length, const char* units) {
  Py_ssize_t start = 0;
  Py_ssize_t stop = 0;
  Py_ssize_t step = 0;
  if (!PySlice_Check(index.ptr()) || PySlice_Unpack(index.ptr(), &start, &stop, &step) != 0 ||
      step != 1) {
    clear_error_but_keep_interrupt();
    throw InvalidArgument(std::string("A buffer takes a slice of ") + units +
                          " with no step, such as [16:32], not " + nb::repr(index).c_str() + ".");
  }
  const auto end = static_cast<Py_ssize_t>(length);
  if (index.attr("stop").is_none()) stop = end;
  if (start < 0) start += end;
  if (stop < 0) stop += end;
  if (start < 0 || start > stop || stop > end) {
    throw InvalidArgument(std::string(nb::repr(index).c_str()) +
                          " is no range within the buffer's " + std::to_string(length) + " " +
                          units + ".");
  }
  return {static_cast<Address>(start), static_cast<Address>(stop)};
}

StreamRef take_stream(const Claim& claim, nb::handle stream) {
  const StreamRef named = to_stream_on(claim->driver(), stream, claim->stream());
  claim->lend_to(named);
  return named;
}

// The other end of a copy has the rows of a pitched buffer with their padding, or without.
Rows rows_for(const Buffer& buffer, std::size_t nbytes, bool may_be_padded, const char* other_end) {
  if (nbytes == buffer.rows.size()) return buffer.rows;
  if (nbytes == buffer.nbytes && may_be_padded) return buffer.with_padding();
  std::string has = std::to_string(buffer.rows.size());
  if (buffer.pitched) {
    has += " in " + std::to_string(buffer.rows.height) + " rows of " +
           std::to_string(buffer.rows.width);
  }
  throw InvalidArgument(std::string("The ") + other_end + " has " + std::to_string(nbytes) +
                        " bytes, and the buffer at " + format_address(buffer.rows.address) +
                        " has " + has + ". Check the type, or slice the larger one.");
}

// If a narrower type would make the array fit the rows, it far more likely has the wrong type.
Rows rows_for(const Buffer& buffer, const HostArray& array) {
  const Rows& rows = buffer.rows;
  const bool wrong_type = rows.width > 0 && rows.pitch % rows.width == 0 &&
                          array.item_size() % (rows.pitch / rows.width) == 0;
  return rows_for(buffer, array.nbytes(), !wrong_type, "array");
}

void fill_buffer(const Buffer& self, nb::handle value, nb::handle stream) {
  const Claim claim(self.live());
  const std::uint8_t byte = to_byte(value);
  fill({claim->driver(), self.with_padding()}, byte, take_stream(claim, stream).handle);
}

void upload_to(const Buffer& self, nb::handle array, nb::handle stream) {
  const Claim claim(self.live());
  const HostArray source(array, HostArray::Use::Read);
  const Rows rows = rows_for(self, source);
  source.upload_to({claim->driver(), rows}, take_stream(claim, stream).handle);
}

nb::object new_array_for(const Buffer& buffer) {
  const Rows& rows = buffer.rows;
  const nb::object shape =
      buffer.pitched ? nb::make_tuple(rows.height, rows.width) : nb::make_tuple(rows.width);
  return nb::module_::import_("numpy").attr("empty")(shape, "uint8");
}

nb::object download_from(const Buffer& self, nb::handle out, nb::handle stream) {
  const Claim claim(self.live());
  nb::object array = out.is_none() ? new_array_for(self) : nb::borrow(out);
  const HostArray destination(array, HostArray::Use::Write);
  const Rows rows = rows_for(self, destination);
  destination.download_from({claim->driver(), rows}, take_stream(claim, stream).handle);
  return array;
}

void copy_from(const Buffer& self, nb::handle other, nb::handle stream) {
  if (instance_of<Buffer>(other) == nullptr) {
    throw InvalidArgument(std::string("The source is a ") + nb::inst_name(other).c_str() +
                          ", and no Buffer. Use upload() for memory of the host.");
  }
  const Buffer& source = *nb::inst_ptr<Buffer>(other);
  const Claim to(self.live());
  const Claim from(source.live());
  if (to->driver().name() != from->driver().name()) {
    throw InvalidArgument("The buffers are of different drivers. Use download() and upload().");
  }
  const bool takes_padding = !self.pitched && self.nbytes == source.nbytes;
  const Rows from_rows = takes_padding ? source.with_padding() : source.rows;
  const Rows to_rows = rows_for(self, from_rows.size(), !source.pitched, "source");
  StreamRef named = take_stream(to, stream);
  named.driver = &to->driver();
  from->lend_to(named);
  copy_on_device({to->driver(), to_rows}, {from->driver(), from_rows}, named.handle);
  // The caller named no stream, and so cannot know to hold back later writes to the source.
  if (stream.is_none())
    order_after(from->driver(), from->stream().handle, to->driver(), named.handle);
}

}  // namespace

Buffer slice(const Buffer& buffer, nb::handle index) {
  buffer.live()->require_usable();
  Buffer part = buffer;
  Rows& rows = part.rows;
  if (!buffer.pitched) {
    const Span bytes = range_of(index, buffer.nbytes, "bytes");
    rows = {rows.address + bytes.begin, bytes.size()};
    part.nbytes = rows.size();
    return part;
  }
  const bool both = PyTuple_Check(index.ptr()) && nb::len(index) == 2;
  const Span lines = range_of(both ? index[0] : index, rows.height, "rows");
  const Span columns = both ? range_of(index[1], rows.width, "bytes a row") : Span{0, rows.width};
  const bool owns_padding = buffer.nbytes > rows.size() && columns.size() == rows.width;
  rows = {rows.row(lines.begin) + columns.begin, columns.size(), lines.size(), rows.pitch};
  part.nbytes = owns_padding ? rows.pitch * rows.height : rows.size();
  return part;
}

void bind_buffer_copies(nb::class_<Buffer>& buffer_class) {
  buffer_class
      .def("fill", &fill_buffer, "value"_a.none(), "stream"_a = nb::none(),
           "Queue setting every byte to `value`.")
      .def("upload", &upload_to, "array"_a.none(), "stream"_a = nb::none(),
           "Queue a copy from a host array. Unless that is pinned, it may be changed at once.")
      .def("download", &download_from, "out"_a = nb::none(), "stream"_a = nb::none(),
           "Copy into `out`, or into a new uint8 NumPy array, and return it when that is done.")
      .def("copy_from", &copy_from, "source"_a.none(), "stream"_a = nb::none(),
           "Queue a copy from another buffer, which may be on another device.");
}

}  // namespace gpuheap::bindings
