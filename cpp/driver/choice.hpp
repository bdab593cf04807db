#pragma once

// The driver and the device of a call that names neither.

#include "driver/driver.hpp"

namespace gpuheap {

enum class DriverKind : std::uint8_t { Cuda, Host };

DriverKind driver_kind(std::string_view name);  // Throws for an unknown one.
inline DriverKind kind_of(const Driver& driver) {
  return driver.name() == "cuda" ? DriverKind::Cuda : DriverKind::Host;
}

// What the program chose, else GPUHEAP_DRIVER, else "cuda" if it works. As in
// gpuheap/_base/drivers.py.
DriverKind default_driver();
void choose_default_driver(std::optional<DriverKind> kind);

Driver& open_driver(DriverKind kind, int device);
// The device that `cudaMalloc` would use in this thread.
Driver& current_device(DriverKind kind);

}  // namespace gpuheap
