#pragma once

#include "frontends/python/bindings.hpp"
#include "transfer/transfers.hpp"

namespace gpuheap::bindings {

// The host's end of a copy: any object with the buffer protocol, as its bytes in C order.
class HostArray {
 public:
  enum class Use : std::uint8_t { Read, Write };

  HostArray(nb::handle object, Use use);
  HostArray(const HostArray&) = delete;

  [[nodiscard]] std::size_t nbytes() const { return view_.len; }
  [[nodiscard]] std::size_t item_size() const { return view_.itemsize; }

  // The rows are no more than `nbytes`.
  void upload_to(const DeviceRows& to, StreamHandle stream) const;
  void download_from(const DeviceRows& from, StreamHandle stream) const;

 private:
  struct View : Py_buffer {
    ~View() { PyBuffer_Release(this); }
  };

  void open(nb::handle object);

  View view_{};
  nb::object strided_;  // The caller's array, if `view_` shows a packed copy of it.
};

// Lets go of the sources in other libraries' pinned memory whose uploads are over.
void drop_finished_sources();

}  // namespace gpuheap::bindings
