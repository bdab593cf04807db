#pragma once

// The driver and the device of a call that names neither.

#include "driver/driver.hpp"

namespace gpuheap {

enum class DriverKind : std::uint8_t { Cuda, Host };

DriverKind driver_kind(std::string_view name);  // Throws for an unknown one.
inline DriverKind kind_of(const Driver& driver) {
  return driver.name() == "cuda" ? DriverKind::Cuda : DriverKind::Host;
}

struct UsableDriver {
  DriverKind kind;      // "cuda" if it works.
  std::string warning;  // Empty unless the machine has a GPU that cannot be used.
};
UsableDriver find_usable_driver();

// What the program chose, else GPUHEAP_DRIVER, else the usable one.
DriverKind default_driver();
void choose_default_driver(std::optional<DriverKind> kind);

Driver& open_driver(DriverKind kind, int device);
// The device that `cudaMalloc` would use in this thread.
Driver& current_device(DriverKind kind);

}  // namespace gpuheap
