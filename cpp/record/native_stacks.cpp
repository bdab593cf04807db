#include "record/native_stacks.hpp"

#include <link.h>
#include <sys/stat.h>
#include <unwind.h>

#include <array>
#include <fstream>
#include <limits>
#include <ranges>
#include <span>

namespace gpuheap {
namespace {

// An address inside each call's instruction, innermost first. A deeper stack loses its outer calls.
struct Unwound {
  std::array<Address, 256> calls;
  std::size_t depth = 0;
};

_Unwind_Reason_Code add_call(_Unwind_Context* frame, void* stack) {
  auto& [calls, depth] = *static_cast<Unwound*>(stack);
  int interrupted = 0;
  const Address next = _Unwind_GetIPInfo(frame, &interrupted);
  // A call returns to the instruction after it, which may belong to the next line.
  if (next != 0) calls[depth++] = interrupted != 0 ? next : next - 1;
  return depth < calls.size() ? _URC_NO_REASON : _URC_END_OF_STACK;
}

// Once a module is unloaded, another can take its addresses.
std::uint64_t modules_unloaded() {
  std::uint64_t count = 0;
  const auto read = [](dl_phdr_info* module, std::size_t /*size*/, void* result) {
    *static_cast<std::uint64_t*>(result) = module->dlpi_subs;
    return 1;
  };
  dl_iterate_phdr(read, &count);
  return count;
}

struct Module {
  Address base = 0;
  const char* name = nullptr;  // Null for code that was generated at run time.
};

// `dladdr` would wait for a thread that is inside `dlopen`, which may be waiting for our caller.
Module module_at(Address address) {
  std::pair<Address, Module> search{address, {}};
  const auto look = [](dl_phdr_info* module, std::size_t /*size*/, void* data) {
    auto& [wanted, found] = *static_cast<std::pair<Address, Module>*>(data);
    for (const auto& segment : std::span(module->dlpi_phdr, module->dlpi_phnum)) {
      const Address offset = wanted - module->dlpi_addr - segment.p_vaddr;
      if (segment.p_type == PT_LOAD && offset < segment.p_memsz) {
        found = {module->dlpi_addr, module->dlpi_name};
      }
    }
    return found.name != nullptr ? 1 : 0;
  };
  dl_iterate_phdr(look, &search);
  return search.second;
}

// The loader has no name for the program itself, and a library's may be relative to a folder that
// the program has left.
std::string file_mapped_at(Address address) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (address >= std::stoull(line.substr(line.find('-') + 1), nullptr, 16)) continue;
    return line.substr(std::min(line.find('/'), line.size()));
  }
  return "";
}

// None for gpuheap's own code. The file's time shows later whether it has been rebuilt since.
std::vector<Call> calls_at(Address address) {
  const auto [base, name] = module_at(address);
  const bool is_ours = name == module_at(reinterpret_cast<Address>(&native_stack)).name;
  if (name == nullptr || is_ours || address - base > std::numeric_limits<int>::max()) return {};
  const std::string path = name[0] == '/' ? name : file_mapped_at(address);
  struct stat status{};
  if (path.empty()) return {};
  stat(path.c_str(), &status);
  const std::int64_t time_ns = (status.st_mtim.tv_sec * 1'000'000'000) + status.st_mtim.tv_nsec;
  return {{path, "<native>" + std::to_string(time_ns), static_cast<int>(address - base)}};
}

}  // namespace

StackId native_stack() {
  Unwound unwound;
  _Unwind_Backtrace(add_call, &unwound);
  const auto calls = std::span(unwound.calls).first(unwound.depth) | std::views::reverse;
  const std::uint64_t seed = mix(4, modules_unloaded());
  std::uint64_t fingerprint = seed;
  for (const Address call : calls) fingerprint = mix(fingerprint, call);
  StackId stack = stacks().find(fingerprint);
  if (stack != kNoStack) [[likely]] {
    return stack;
  }
  // Only the calls beyond the longest known beginning are described.
  fingerprint = seed;
  for (const Address call : calls) {
    fingerprint = mix(fingerprint, call);
    const StackId known = stacks().find(fingerprint);
    stack = known != kNoStack ? known : stacks().add(fingerprint, stack, calls_at(call));
  }
  return stack;
}

}  // namespace gpuheap
