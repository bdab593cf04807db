#include "pause/caretaker.hpp"

#include <charconv>
#include <thread>

#include "base/host_room.hpp"
#include "base/run_folder.hpp"
#include "base/text.hpp"
#include "base/threads.hpp"
#include "driver/context_changes.hpp"
#include "pause/pausing.hpp"

namespace gpuheap::caretaker {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using namespace std::chrono_literals;

constexpr Clock::duration kFrequent = 10min;  // Pauses that follow within this keep their memory.

struct Duties {
  std::mutex mutex;
  bool is_running = false;
  bool has_read_environment = false;
  std::optional<Seconds> idle_time;
  std::optional<Clock::time_point> latest_pause;
  bool pauses_are_frequent = false;
  bool (*look_after_spills)() = nullptr;
  bool has_new_spills = false;
  Clock::time_point spares_kept_until;
  std::mutex at_work;  // The process must not shut CUDA down under a pause.
  std::atomic<bool> exiting{false};
};
Duties* duties = new Duties;

std::size_t sum_of(std::uint64_t Stats::* figure) {
  std::size_t sum = 0;
  for (const auto& heap : open_heaps()) sum += heap->stats().*figure;
  return sum;
}

class IdleWatch {
 public:
  void look(Seconds idle_time) {
    const std::uint64_t activity = gate::traffic().ever + sum_of(&Stats::allocations);
    if (std::exchange(activity_, activity) != activity) since_ = Clock::now();
    if (Clock::now() - since_ < idle_time || gate::has(gate::kAsleep | gate::kHeld)) return;
    since_ = Clock::now();
    if (failed_at_ == activity || sum_of(&Stats::held_bytes) == 0) return;
    try {
      Turn turn(open_heaps());
      if (turn.standstill().wait(20ms)) put_to_sleep(turn);
    } catch (const std::exception& error) {
      failed_at_ = activity;
      if (std::exchange(failure_, error.what()) != error.what()) {
        std::fprintf(stderr, "gpuheap: The idle job was not paused. %s\n", error.what());
      }
    }
  }

 private:
  std::uint64_t activity_ = 0;
  Clock::time_point since_ = Clock::now();
  std::optional<std::uint64_t> failed_at_;
  std::string failure_;
};

// False if the job was too busy. It has stood still for a while then.
bool release_spares_unless_kept(Clock::time_point kept_until) {
  const std::size_t spare = host_store::spare_bytes();
  const bool was_asked_for = kept_until == Clock::time_point::max();
  if (spare == 0 || was_asked_for || (Clock::now() < kept_until && host_room() > spare / 2))
    return true;
  Turn turn(open_heaps());
  if (!turn.standstill().wait(1s)) return false;
  host_store::release_spares();
  return true;
}

bool has_spills_after_a_look() {
  std::unique_lock lock(duties->mutex);
  duties->has_new_spills = false;
  const auto look = duties->look_after_spills;
  lock.unlock();
  return look != nullptr && look();
}

void run() {
  Clock::time_point next_release;
  for (IdleWatch idle;; std::this_thread::sleep_for(200ms)) {
    const std::lock_guard working(duties->at_work);
    const bool is_spilling = !duties->exiting && has_spills_after_a_look();
    std::unique_lock lock(duties->mutex);
    const std::optional<Seconds> idle_time = duties->idle_time;
    const Clock::time_point kept_until = duties->spares_kept_until;
    // A pause that is under way has not been counted yet.
    const bool has_duties = is_spilling || duties->has_new_spills || idle_time ||
                            gate::has(gate::kShut) || host_store::spare_bytes() > 0 ||
                            sum_of(&Stats::paused_bytes) > 0;
    duties->is_running = has_duties && !duties->exiting;
    if (!duties->is_running) return;
    lock.unlock();
    const auto contexts_stay = try_to_keep_contexts_of(gpus_with_heaps());
    if (!contexts_stay || gate::has(gate::kShut)) continue;
    if (idle_time) idle.look(*idle_time);
    if (is_spilling || Clock::now() < next_release) continue;
    ignoring_errors([&] {
      if (!release_spares_unless_kept(kept_until)) next_release = Clock::now() + 1min;
    });
  }
}

// Each handler comes after CUDA's own, and so runs before it.
void start() {
  if (duties->is_running) return;
  std::atexit([] {
    duties->exiting = true;
    const std::lock_guard last_work_is_over(duties->at_work);
  });
  start_quiet_thread("gpuheap-care", run);
  duties->is_running = true;
}

void start_if_job_may_idle() {
  const std::lock_guard guard(duties->mutex);
  if (const char* variable = std::getenv("GPUHEAP_PAUSE_IDLE");
      !std::exchange(duties->has_read_environment, true) && variable != nullptr) {
    const std::string text = normalised(variable);
    double seconds = 0;
    const char* end = std::from_chars(text.data(), text.data() + text.size(), seconds).ptr;
    if (seconds > 0 && *end == '\0') {
      duties->idle_time = Seconds(seconds);
    } else if (!text.empty()) {
      throw InvalidArgument("GPUHEAP_PAUSE_IDLE: Use a number of seconds above 0, not '" + text +
                            "'.");
    }
  }
  if (duties->idle_time) start();
}

void restart_in_child() {
  duties = new Duties{.has_read_environment = duties->has_read_environment,
                      .idle_time = duties->idle_time};
  Turn::restart_in_child();
}

[[maybe_unused]] const bool registered = [] {
  Runtime::call_for_new_heaps(start_if_job_may_idle);
  return pthread_atfork(nullptr, nullptr, restart_in_child) == 0;
}();

}  // namespace

void pause_when_idle(std::optional<Seconds> after) {
  const std::lock_guard guard(duties->mutex);
  duties->has_read_environment = true;
  duties->idle_time = after;
  if (after && !runtime().heaps()->empty()) start();
}

void look_after_spills(bool (*look)()) {
  const std::lock_guard guard(duties->mutex);
  duties->look_after_spills = look;
  duties->has_new_spills = true;
  start();
}

void note_pause() {
  const std::lock_guard guard(duties->mutex);
  const auto before = std::exchange(duties->latest_pause, Clock::now());
  duties->pauses_are_frequent = before && Clock::now() - *before < kFrequent;
  start();
}

bool decide_on_host_memory(std::optional<bool> asked) {
  const std::lock_guard guard(duties->mutex);
  const bool keeps =
      asked ? *asked : duties->pauses_are_frequent && host_room() > sum_of(&Stats::host_bytes);
  duties->spares_kept_until = !keeps  ? Clock::time_point()
                              : asked ? Clock::time_point::max()
                                      : Clock::now() + kFrequent;
  return keeps;
}

}  // namespace gpuheap::caretaker
