#include "spill/launches.hpp"

#include <pthread.h>

#include <bit>
#include <map>
#include <set>

#include "base/spin_lock.hpp"
#include "base/threads.hpp"
#include "driver/known_captures.hpp"
#include "spill/demand.hpp"
#include "spill/watching.hpp"

namespace gpuheap::spill {
namespace {

using namespace std::chrono_literals;

constexpr double kLinkBytesASecond = 40e9;
constexpr double kFewestPasses = 1.0 / 8;
constexpr double kMostPasses = 32;
constexpr double kPassesOfTiles = 8;
constexpr double kPassesOfAnUpdate = 1.25;  // It reads and writes, which the link does at once.

struct Habit {
  std::optional<double> passes;
  std::uint64_t chances_to_measure = 0;
  std::uint64_t trades = 0;
};

// It is never destroyed, since programs launch until the very end. A handle may come to mean
// another kernel, which costs time at the most.
struct Knowledge {
  SpinLock lock;
  std::map<std::pair<Address, int>, Habit> habits;
  std::array<std::set<Address>, 2> captured;  // By kernels that stream, and by the others.
  Clock::time_point no_trials_until;

  Habit& habit_of(const Kernel& kernel) {
    return habits[{kernel.function, std::bit_width(kernel.blocks_in_grid)}];
  }
};
Knowledge* known = new Knowledge;
[[maybe_unused]] const int registered_for_forks =
    pthread_atfork(nullptr, nullptr, [] { known = new Knowledge; });

// Matrix products, convolutions and attention keep tiles in shared memory, and read each many
// times.
bool seems_tiled(const Kernel& kernel) { return kernel.shared_bytes >= 24 * KiB; }

bool becomes_idle(Driver& driver, Clock::duration patience) {
  const Unwatched own_calls;
  const Clock::time_point deadline = Clock::now() + patience;
  const std::unique_ptr<Fence> fence = driver.captures().fence_device();
  for (Backoff backoff; fence == nullptr || !fence->passed(); backoff.pause()) {
    if (fence == nullptr || Clock::now() > deadline) return false;
  }
  return true;
}

void before_graph() {
  for (const bool tiled : {false, true}) {
    std::unique_lock lock(known->lock);
    const std::set<Address>& captured = known->captured.at(tiled ? 1 : 0);
    const std::vector<Address> words(captured.begin(), captured.end());
    lock.unlock();
    before_work({.words = words, .passes = tiled ? kPassesOfTiles : 1, .may_fetch = false});
  }
}

// The time says little unless the link has had a good share of it.
bool is_worth_timing(const Operands& operands) {
  constexpr std::size_t kLeastShare = 16;
  return operands.spilled_bytes >= std::max(16 * MiB, operands.bytes / kLeastShare);
}

}  // namespace

Trial::~Trial() {
  const NoCancelling runs_to_its_end;
  using Seconds = std::chrono::duration<double>;
  const Seconds pass(static_cast<double>(spilled_bytes_) / kLinkBytesASecond);
  ignoring_errors([&] {
    becomes_idle(driver_, std::chrono::duration_cast<Clock::duration>(pass * kMostPasses));
    const double passes = std::clamp((Clock::now() - began_) / pass, kFewestPasses, kMostPasses);
    const std::lock_guard guard(known->lock);
    std::optional<double>& before = known->habit_of(kernel_).passes;
    // Other work, or the loading of the kernel, can only have made it seem slower.
    before = std::min(passes, before.value_or(passes));
  });
}

std::unique_ptr<Trial> before_launch(Driver& driver, const Kernel& kernel,
                                     const std::vector<Address>& words) {
  constexpr std::size_t kWordsOfAList = 256;
  // A kernel that goes on causing trades is tried in place now and then, in case it only streams.
  constexpr std::uint64_t kTradesBeforeATrial = 16;
  if (kernel.is_graph) {
    before_graph();
    return nullptr;
  }
  if (kernel.function == 0) {
    before_work({.words = words});
    return nullptr;
  }
  // An optimizer's kernel lists many tensors, and takes several launches for a large one. The time
  // of one launch says nothing then, and a slow one would have its state fetched in every step.
  if (words.size() >= kWordsOfAList && !seems_tiled(kernel)) {
    before_work({.words = words, .passes = kPassesOfAnUpdate, .series = kernel.function});
    return nullptr;
  }
  std::unique_lock lock(known->lock);
  Habit& habit = known->habit_of(kernel);
  const Access access{
      .words = words,
      .passes = habit.passes.value_or(seems_tiled(kernel) ? kPassesOfTiles : 1),
      .may_fetch = habit.trades < kTradesBeforeATrial << (2 * std::min<std::uint64_t>(
                                                                  habit.chances_to_measure, 16))};
  lock.unlock();
  const Operands operands = before_work(access);
  lock.lock();
  if (operands.needed_a_trade) ++habit.trades;
  if (!is_worth_timing(operands)) {
    if (!access.may_fetch && operands.spilled_bytes > 0) habit.trades = 0;
    return nullptr;
  }
  if (!std::has_single_bit(++habit.chances_to_measure) || Clock::now() < known->no_trials_until)
    return nullptr;
  lock.unlock();
  if (becomes_idle(driver, 2s))
    return std::make_unique<Trial>(driver, kernel, operands.spilled_bytes);
  lock.lock();
  known->no_trials_until = Clock::now() + 60s;
  return nullptr;
}

void note_captured(const Kernel& kernel, const std::vector<Address>& words) {
  constexpr std::size_t kMostWords = 1 << 14;
  const auto could_be_address = [](Address word) { return word >> 32U != 0 && word >> 48U == 0; };
  const std::lock_guard guard(known->lock);
  std::set<Address>& captured = known->captured.at(seems_tiled(kernel) ? 1 : 0);
  for (const Address word : words) {
    if (captured.size() < kMostWords && could_be_address(word)) captured.insert(word);
  }
}

}  // namespace gpuheap::spill
