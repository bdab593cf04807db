#include "check/cuda/nvrtc.hpp"

#include <dlfcn.h>

#include <array>

#include "base/error.hpp"

namespace gpuheap {
namespace {

template <class... Arguments>
bool succeeds(void* nvrtc, const std::string& function, Arguments... arguments) {
  const auto call = reinterpret_cast<int (*)(Arguments...)>(dlsym(nvrtc, function.c_str()));
  return call != nullptr && call(arguments...) == 0;
}

// Empty if NVRTC has none.
std::string output_of(void* nvrtc, void* program, const std::string& getter) {
  std::size_t size = 0;
  if (!succeeds(nvrtc, getter + "Size", program, &size)) return {};
  std::string output(size, '\0');
  return succeeds(nvrtc, getter, program, output.data()) ? output : "";
}

// The headers are installed beside this library.
std::string folder_of_headers() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&folder_of_headers), &self);
  const std::string_view path = self.dli_fname;
  return std::string(path.substr(0, path.rfind('/') + 1)) + "include";
}

}  // namespace

std::string compile_sweep_kernel(void* nvrtc, int capability) {
  const std::string architecture = "sm_" + std::to_string(capability);
  const std::string target = "-arch=" + architecture;
  const std::string headers = "-I" + folder_of_headers();
  const std::array options{"-std=c++17", target.c_str(), headers.c_str()};
  void* program = nullptr;
  const Rollback destroy([&] { succeeds(nvrtc, "nvrtcDestroyProgram", &program); });
  if (succeeds(nvrtc, "nvrtcCreateProgram", &program, "#include <gpuheap/detail/sweep.cuh>\n",
               "gpuheap.cu", 0, nullptr, nullptr) &&
      succeeds(nvrtc, "nvrtcCompileProgram", program, int{options.size()}, options.data())) {
    return output_of(nvrtc, program, "nvrtcGetCUBIN");
  }
  const std::string log = output_of(nvrtc, program, "nvrtcGetProgramLog");
  throw Error("NVRTC cannot compile gpuheap's kernel for " + architecture + ": " +
              log.substr(0, log.find('\0')));
}

}  // namespace gpuheap
