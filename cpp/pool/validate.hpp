#pragma once

#include "pool/pool.hpp"

namespace gpuheap {

// Throws an error that names the first invariant that does not hold. `pools` are all that share
// the resources.
void validate(const Resources& resources, std::initializer_list<const Pool*> pools);

}  // namespace gpuheap
