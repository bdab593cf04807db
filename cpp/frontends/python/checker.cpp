// What gpuheap/_checking needs.

#include <cxxabi.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "check/session.hpp"
#include "frontends/python/bindings.hpp"

namespace gpuheap::bindings {
namespace {

constexpr std::array kDriverKinds{DriverKind::Cuda, DriverKind::Host};

nb::handle find_arguments;  // For the life of the process.

void start(bool precise, bool guard, bool guard_before, const nb::bytes& cuda_folders,
           nb::handle arguments_of) {
  check::GuardMode guard_mode = check::GuardMode::RedZones;
  if (guard || guard_before)
    guard_mode = guard ? check::GuardMode::GuardAfter : check::GuardMode::GuardBefore;
  find_arguments = arguments_of.inc_ref();
  check::start({guard_mode, precise}, cuda_folders.c_str());
}

nb::bytes evidence() {
  std::string rows;
  for (const DriverKind kind : kDriverKinds) rows += check::checker(kind)->evidence();
  return nb::bytes(rows.data(), rows.size());
}

nb::bytes demangle(const nb::bytes& symbol) {
  const std::unique_ptr<char, decltype(&std::free)> name(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), &std::free);
  return name != nullptr ? nb::bytes(name.get()) : symbol;
}

}  // namespace

void queue_function(Driver& driver, StreamHandle stream, nb::handle function,
                    const std::function<void()>& call) {
  WorkObserver* observer = work_observer(kind_of(driver));
  if (observer == nullptr) return call();
  // How sure each address is to be used: see `Certainty` in gpuheap/_checking/arguments.py.
  enum Certainty : std::uint8_t { kAtHand, kHeld, kUsed };
  using Pointers = std::vector<std::pair<Address, int>>;
  const auto [name, pointers] =
      nb::cast<std::pair<std::string, Pointers>>(find_arguments(function));
  std::vector<Word> words;
  for (const auto& [address, certainty] : pointers) {
    words.push_back({address, nullptr, certainty != kUsed, certainty == kHeld});
  }
  if (kind_of(driver) == DriverKind::Cuda) {
    observer->will_queue_host_function();
    const CaptureId capture = driver.streams().capture_id(stream);
    observer->will_signal({&driver, stream}, {Signal::Kind::KnownFunction, {}, words, capture});
    return call();
  }
  watched({Work::Kind::Function, {&driver, stream}, lasting_name(name), words}, call);
}

void bind_checker(nb::module_& module) {
  module.def("start_checker", &start);
  module.def("start_unpooled", &check::start_unpooled);
  module.def("try_watching", [] { return check::cuda_tools().try_watching(); });
  module.def("stop_watching", [] { return check::cuda_tools().stop_watching(); });
  module.def("note_unwatched", [](const std::string& when, const std::string& cause) {
    check::cuda_tools().note_unwatched(when, cause);
  });
  module.def("checker_gaps", [] {
    const std::string lines = check::cuda_tools().gaps();
    return nb::bytes(lines.data(), lines.size());
  });
  module.def("verify", &check::verify_all);
  module.def("evidence", &evidence);
  module.def("demangle", &demangle);
}

}  // namespace gpuheap::bindings
