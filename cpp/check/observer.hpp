#pragma once

#include "check/state.hpp"

namespace gpuheap::check {

// The observer hears of the program's work, events, waits and graphs, and keeps `state` up to date.
std::unique_ptr<WorkObserver> make_observer(State& state);

}  // namespace gpuheap::check
