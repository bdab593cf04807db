#pragma once

// Which calls the shim has taken over.

#include "common.hpp"

// Prints each version of the named calls that the driver hands out in place of a hook.
inline void missed_hooks() {
  MUST(cuInit(0));
  for (size_t at = 2; words[at] != nullptr; ++at) {
    for (const int version : {11020, 11080, 12000, 12030, 12080, 13000}) {
      for (const cuuint64_t per_thread : {1, 2}) {
        void* function = nullptr;
        Dl_info found{};
        cuGetProcAddress(words[at], &function, version, per_thread, nullptr);
        if (function == nullptr || !dladdr(function, &found)) continue;
        if (std::strstr(found.dli_fname, "libgpuheap") == nullptr) {
          std::printf("%s at %d: %s\n", words[at], version, found.dli_sname);
        }
      }
    }
  }
}
