#include "record/calling_library.hpp"

#include <link.h>

#include <algorithm>
#include <span>
#include <vector>

#include "record/native_stacks.hpp"
#include "record/unwinder.hpp"

namespace gpuheap {
namespace {

const auto& libraries = *new std::vector<NvidiaLibrary>{
    {"libcufft", "cuFFT plans"},         {"libcublas", "cuBLAS handles"},
    {"libcudnn", "cuDNN handles"},       {"libcusolver", "cuSOLVER handles", true},
    {"libcusparse", "cuSPARSE handles"}, {"libcurand", "cuRAND generators"},
    {"libnccl", "NCCL buffers"}};

struct Search {
  std::span<const Address> calls;  // Those beyond the library that was found so far.
  const NvidiaLibrary* found = nullptr;
};

int look_in(dl_phdr_info* module, std::size_t /*size*/, void* data) {
  auto& search = *static_cast<Search*>(data);
  const std::string_view path = module->dlpi_name;
  const std::string_view file = path.substr(path.rfind('/') + 1);
  const auto known = std::ranges::find_if(
      libraries, [&](const NvidiaLibrary& each) { return file.starts_with(each.file); });
  if (known == libraries.end()) return 0;
  for (const auto& segment : std::span(module->dlpi_phdr, module->dlpi_phnum)) {
    const auto is_inside = [&](Address call) {
      return call - module->dlpi_addr - segment.p_vaddr < segment.p_memsz;
    };
    const auto call = std::ranges::find_if(search.calls, is_inside);
    if (segment.p_type == PT_LOAD && call != search.calls.end()) {
      search = {{std::next(call), search.calls.end()}, &*known};
    }
  }
  return 0;
}

}  // namespace

const NvidiaLibrary* calling_library() {
  if (!runs_on_threads_own_stack()) return nullptr;
  Unwound unwound;
  unwind(unwound, /*most=*/40);  // Enough to get through gpuheap, CUPTI and CUDA's runtime.
  Search search{std::span(unwound.calls).first(unwound.depth)};
  dl_iterate_phdr(look_in, &search);
  return search.found;
}

}  // namespace gpuheap
