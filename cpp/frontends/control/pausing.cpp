#include "frontends/control/pausing.hpp"

#include "base/json.hpp"
#include "driver/context_changes.hpp"
#include "frontends/shim/hooks.hpp"
#include "pause/pausing.hpp"

namespace gpuheap::control {
namespace {

using namespace std::chrono_literals;

// A job stands still while this runs out, so a client that has been stopped is not waited for long.
constexpr std::chrono::milliseconds kForAnswer = 30s;
constexpr std::chrono::milliseconds kForOtherRanks = 10min;
constexpr std::chrono::milliseconds kForContextToEnd = 5s;

// Answers each "wait" and "step" with "still" or the obstacle. True if the client then says "save".
bool come_to_standstill(Conversation& client, Standstill& standstill) {
  for (bool is_still = false;;) {
    const std::optional<std::string> word = client.hear(kForAnswer);
    if (word != "wait" && word != "step") return is_still && word == "save";
    if (word == "step") Standstill::step(1);
    is_still = standstill.wait(20ms);
    client.say(is_still ? "still" : standstill.obstacle());
  }
}

// The program must not end a context while this thread uses it. Empty if one is slow to end.
auto keep_contexts() {
  auto deadline = std::chrono::steady_clock::now() + kForContextToEnd;
  for (Backoff backoff;; backoff.pause()) {
    auto locks = try_to_keep_contexts_of(gpus_with_heaps());
    const auto now = std::chrono::steady_clock::now();
    const bool is_kept_by_a_move = !ContextEnd::any_is_under_way() && !gate::has(gate::kHeld);
    if (is_kept_by_a_move) deadline = now + kForContextToEnd;
    if (locks || now >= deadline) return locks;
  }
}

Json describe(const Paused& paused) {
  return Json::object({{"saved_bytes", paused.saved_bytes},
                       {"dropped_bytes", paused.dropped_bytes},
                       {"shared_bytes", paused.shared_bytes},
                       {"outside_bytes", paused.outside_bytes}});
}

}  // namespace

void pause_on_request(Conversation& client, const std::string& /*argument*/) {
  // Python may have copies of the driver's functions that only it could find.
  if (!has_interpreter() && !gpus_with_heaps().empty()) shim::watch_loaded_driver();
  const auto contexts_stay = keep_contexts();
  if (!contexts_stay && !gate::has(gate::kHeld)) {
    throw Error("The job is in the middle of ending a CUDA context.");
  }
  Turn turn(open_heaps());
  const bool was_asleep = gate::has(gate::kAsleep);
  if (!client.say("shut") || !come_to_standstill(client, turn.standstill())) return;
  client.say(describe(put_to_sleep(turn)).text());
  if (client.hear(kForOtherRanks) == "hold") {
    gate::set(gate::kHeld, true);
    client.say("held");
  } else if (!was_asleep) {
    // If the room has gone meanwhile, the job is left asleep, and waits for it at its next call.
    prepare_waking(turn);
    turn.finish_resume(false);
  }
}

void resume_on_request(Conversation& client, const std::string& argument) {
  // A held job has no work that an end could wait for, so one that is slow awaits this resume.
  const auto contexts_stay = keep_contexts();
  Turn turn(open_heaps());
  try {
    if (gate::has(gate::kAsleep)) {
      turn.standstill().require(kForAnswer);
      prepare_waking(turn);
    }
  } catch (const OutOfMemory& error) {
    client.say(error.what());
    return;
  }
  if (!client.say("ready") || client.hear(kForAnswer) != "go") return;
  if (gate::has(gate::kAsleep))
    turn.finish_resume(argument == "keep" ? KeepHostMemory(true) : std::nullopt);
  gate::set(gate::kHeld, false);
  client.say("resumed");
}

}  // namespace gpuheap::control
