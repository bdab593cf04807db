#pragma once

#include "record/calling_library.hpp"
#include "record/journal.hpp"

namespace gpuheap::shim {

// A recording gives a name to a block that one of NVIDIA's libraries allocates for itself. Null for
// any other caller, and while nothing is recorded.
inline const std::string* name_by_caller() {
  const NvidiaLibrary* library = journal::active() ? calling_library() : nullptr;
  return library != nullptr ? &library->blocks : nullptr;
}

}  // namespace gpuheap::shim
