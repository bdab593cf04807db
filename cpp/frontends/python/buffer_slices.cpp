#include "frontends/python/buffer.hpp"
#include "frontends/python/interrupts.hpp"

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

}  // namespace gpuheap::bindings
