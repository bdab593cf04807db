// The library that a program loads in place of libcuda.so.1. It depends on the real driver under
// another name, so every symbol that it does not export is the driver's own.
//
// It uses nothing of the C++ runtime, and opens libgpuheap.so by hand. If that fails, as with a
// program that brings an older libstdc++, the program still gets its driver.

#include <dlfcn.h>

#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "frontends/shim/hooked_calls.hpp"

// Each export jumps to the address in its slot, which leaves the arguments as they are.
#if defined(__x86_64__)
#define GPUHEAP_JUMP(slot) "endbr64\n jmp *" slot "(%rip)\n"
#elif defined(__aarch64__)
#define GPUHEAP_JUMP(slot) \
  "hint 34\n adrp x16, " slot "\n ldr x16, [x16, :lo12:" slot "]\n br x16\n"
#endif
#define GPUHEAP_EXPORT(name, handler)                                                           \
  [[gnu::used]] static void* slot_##name asm("slot_" #name);                                    \
  asm(".pushsection .text\n .balign 16\n .globl " #name "\n .type " #name ", %function\n" #name \
      ":\n" GPUHEAP_JUMP("slot_" #name) ".popsection");
// NOLINTNEXTLINE(misc-use-anonymous-namespace,*-unused-but-set-global): The assembly reads them.
GPUHEAP_EXPORTED_CALLS(GPUHEAP_EXPORT)

// gpuheap's own calls go through this handle, since a look-up in this library would find the hooks.
extern "C" {
[[gnu::visibility("default")]] void* gpuheap_real_driver = nullptr;
}

namespace {

using FindHook = void* (*)(const char* name, void* original);

int not_supported() { return 801; }  // CUDA_ERROR_NOT_SUPPORTED

// A process has one gpuheap, so one that Python has loaded comes before the one beside this file.
void* open_gpuheap() {
  constexpr const char* kName = "libgpuheap.so";
  if (void* loaded = dlopen(kName, RTLD_NOW | RTLD_NOLOAD)) return loaded;
  Dl_info self{};
  char file[PATH_MAX];      // NOLINT(*-avoid-c-arrays)
  char path[2 * PATH_MAX];  // NOLINT(*-avoid-c-arrays)
  dladdr(reinterpret_cast<void*>(&not_supported), &self);
  if (realpath(self.dli_fname, file) == nullptr) return nullptr;
  *std::strrchr(file, '/') = '\0';
  std::snprintf(path, sizeof path, "%s/%s", file, kName);
  return dlopen(path, RTLD_NOW);
}

void* target_of(const char* name, FindHook find_hook) {
  void* original = dlsym(gpuheap_real_driver, name);
  if (original == nullptr) return reinterpret_cast<void*>(&not_supported);
  return find_hook != nullptr ? find_hook(name, original) : original;
}

[[gnu::constructor]] void fill_slots() {
  gpuheap_real_driver = dlopen("libcuda-driver.so", RTLD_NOW | RTLD_NOLOAD);
  // The link of this name lies beside this library. Opening it makes the loader remember the name,
  // for a process that does not have the folder on its search path.
  dlopen("libcuda.so", RTLD_NOW | RTLD_NOLOAD);
  void* gpuheap = open_gpuheap();
  void* find_hook = gpuheap != nullptr ? dlsym(gpuheap, "gpuheapShimHook") : nullptr;
  if (const char* cause = find_hook == nullptr ? dlerror() : nullptr) {
    std::fprintf(stderr, "gpuheap: this process allocates from CUDA's driver: %s\n", cause);
  }
#define GPUHEAP_FILL(name, handler) \
  slot_##name = target_of(#name, reinterpret_cast<FindHook>(find_hook));
  GPUHEAP_EXPORTED_CALLS(GPUHEAP_FILL)
#define GPUHEAP_ANNOUNCE(name, handler) target_of(#name, reinterpret_cast<FindHook>(find_hook));
  GPUHEAP_NEWER_CALLS(GPUHEAP_ANNOUNCE)
  dlerror();  // A symbol that the driver lacks is no error of the program's.
}

}  // namespace
