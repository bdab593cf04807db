#pragma once

namespace gpuheap::check {

void set_unpooled_hooks(bool new_addresses);  // See `start_unpooled`.

}  // namespace gpuheap::check
