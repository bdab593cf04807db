// What gpuheap/_checking needs.

#include <cxxabi.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/error.hpp"
#include "check/cuda/cupti.hpp"
#include "check/session.hpp"
#include "frontends/python/bindings.hpp"
#include "frontends/python/interrupts.hpp"

namespace gpuheap::bindings {
namespace {

constexpr std::array kDriverKinds{DriverKind::Cuda, DriverKind::Host};

nb::handle find_arguments;  // For the life of the process.

// `prepare_gpu` gives the context and the kernel, or None.
void start(bool precise, bool guard, bool guard_before, nb::handle prepare_gpu,
           nb::handle arguments_of) {
  check::GuardMode guard_mode = check::GuardMode::RedZones;
  if (guard || guard_before)
    guard_mode = guard ? check::GuardMode::GuardAfter : check::GuardMode::GuardBefore;
  find_arguments = arguments_of.inc_ref();
  check::start({guard_mode, precise}, [prepare = prepare_gpu.inc_ref()](Driver& driver) {
    if (kind_of(driver) == DriverKind::Host) return host_sweeper(driver);
    std::optional<std::pair<Address, Address>> loaded;
    bool answered = false;
    call_python([&] {
      loaded = nb::cast<decltype(loaded)>(prepare(driver.device()));
      answered = true;
    });
    if (!answered) throw Error("The loading of the checker's kernel was interrupted.");
    return loaded ? cuda_sweeper(driver, loaded->first, loaded->second) : nullptr;
  });
}

// The checker must never believe that it hears of calls while it does not.
void watch_calls(const std::optional<nb::bytes>& cupti) {
  WorkObserver& observer = check::checker(DriverKind::Cuda)->observer();
  if (!cupti) observer.set_watching(false);
  cupti ? watch_cuda_calls(cupti->c_str()) : stop_watching_cuda_calls();
  if (cupti) observer.set_watching(true);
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
  if (kind_of(driver) == DriverKind::Cuda) {
    observer->will_queue_host_function();
    return call();
  }
  using Pointers = std::vector<std::pair<Address, bool>>;
  const auto [name, pointers] =
      nb::cast<std::pair<std::string, Pointers>>(find_arguments(function));
  std::vector<Word> words;
  for (const auto& [address, direct] : pointers) words.push_back({address, nullptr, !direct});
  watched({Work::Kind::Function, {&driver, stream}, lasting_name(name), words}, call);
}

void bind_checker(nb::module_& module) {
  module.def("start_checker", &start);
  module.def("start_unpooled", &check::start_unpooled);
  module.def("watch_cuda_calls", &watch_calls, "cupti"_a.none());
  module.def("verify", [](bool last) {
    for (const DriverKind kind : kDriverKinds) check::checker(kind)->verify(last);
  });
  module.def("evidence", &evidence);
  module.def("demangle", &demangle);
}

}  // namespace gpuheap::bindings
