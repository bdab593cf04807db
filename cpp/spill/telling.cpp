#include "spill/telling.hpp"

#include "base/process_label.hpp"
#include "base/run_folder.hpp"
#include "heap/portrait.hpp"
#include "spill/relocating.hpp"

namespace gpuheap::spill {
namespace {

std::atomic<Announcer> the_announcer{nullptr};

// gpuheap/_base/runlog.py reads the files. A process keeps its label across an `exec`.
std::string new_file_name(const char* kind) {
  return kind + ("-" + process_label()) + "-" + std::to_string(now_ns());
}

std::string words_for(int device, std::size_t spilled_bytes, std::size_t asked_bytes) {
  return "Device " + std::to_string(device) + " is out of room, so " + format_size(spilled_bytes) +
         " spills to the host for " +
         (asked_bytes > 0 ? "a request of " + format_size(asked_bytes) : "a resume");
}

// Only Python can make a line of a stack. Without any in the process, the command does it.
void have_printed(const std::string& words) {
  const StackId asker = has_interpreter() ? holder_stack() : current_stack();
  const std::string facts =
      Json::object({{"words", words}, {"asker", asker}, {"frames", frames_of({asker})}}).text();
  if (const Announcer announcer = the_announcer) return announcer(words, facts);
  if (!run_folder::write(new_file_name("first-spill"), facts + "\n", run_folder::Write::Append))
    std::fprintf(stderr, "gpuheap: %s.\n", words.c_str());
}

void name_obstacle(LockedHeap& heap) {
  const char* obstacle = obstacle_to_relocating(heap.heap().driver());
  Told& told = heap.memory().spill_state->told;
  if (obstacle == nullptr || std::exchange(told.has_named_obstacle, true)) return;
  heap.unlocked([&] {
    std::fprintf(stderr,
                 "gpuheap: No page can be moved, so new blocks are made on the host and stay "
                 "there, which can be slow. %s\n",
                 obstacle);
  });
}

std::map<StackId, std::size_t> spilled_by_stack(HeapMemory& memory) {
  std::vector<StackId>& stack_of = memory.spill_state->told.stack_of_origin;
  std::map<StackId, std::size_t> sums;
  for (const auto& [address, use] : memory.spill_state->uses.all()) {
    const Block* block = use.spilled_bytes > 0 ? memory.pools.find_block(address) : nullptr;
    if (block == nullptr || !block->live()) continue;
    if (block->origin >= stack_of.size()) {
      stack_of.clear();
      for (const auto& holder : memory.ledger.holders().read().holders)
        stack_of.push_back(holder.stack);
    }
    sums[stack_of.at(block->origin)] += std::min(use.spilled_bytes, block->requested);
  }
  return sums;
}

// The frames of the stacks in `known` are left out, and the others join those.
Json describe(const std::map<StackId, std::size_t>& sums, std::set<StackId>& known) {
  std::vector<Json> parts;
  std::set<StackId> unknown;
  for (const auto& [stack, nbytes] : sums) {
    parts.push_back(Json::array({stack, nbytes}));
    if (known.insert(stack).second) unknown.insert(stack);
  }
  return Json::object({{"frames", frames_of(std::move(unknown))}, {"parts", Json::array(parts)}});
}

void record(const journal::HeapTag& heap, Op op, std::size_t nbytes, StackId stack = kNoStack) {
  if (!journal::active()) return;
  journal::note_without_stack({.nbytes = nbytes,
                               .stack = stack,
                               .heap = heap.id,
                               .device = static_cast<std::int16_t>(heap.device),
                               .op = op},
                              nullptr);
}

// The file only grows, so a process that is killed leaves at least the peak before this one.
void note_peak(HeapMemory& memory) {
  refresh_uses(memory);  // The thread that has moved the pages may not have got to that yet.
  Told& told = memory.spill_state->told;
  told.at_peak = spilled_by_stack(memory);
  told.peak_bytes = told.spilled_bytes;
  for (const auto& [stack, nbytes] : told.at_peak) record(told.heap, Op::SpilledBy, nbytes, stack);
  if (!run_folder::is_named()) return;
  if (told.file.empty()) told.file = new_file_name("spill-peaks");
  run_folder::write(told.file, describe(told.at_peak, told.stacks_in_file).text() + "\n",
                    run_folder::Write::Append);
}

// A process may end with memory still spilled, long before the rest of its job does.
void show_sign_of_life(Told& told) {
  constexpr std::int64_t kNsBetween = 200'000'000;
  const std::int64_t now = now_ns();
  if (now - told.seen_ns < kNsBetween) return;
  told.seen_ns = now;
  if (!run_folder::is_named()) return;
  // Replacing a file may wait for the disk, and adding to one does not.
  run_folder::write("spill-seen-" + process_label(),
                    {reinterpret_cast<const char*>(&now), sizeof(now)}, run_folder::Write::Append);
}

}  // namespace

Told::~Told() {
  if (spilled_bytes > 0) record(heap, Op::Spilled, 0);
}

void set_announcer(Announcer announcer) { the_announcer = announcer; }

void announce(LockedHeap& heap, std::size_t spilled_bytes, std::size_t asked_bytes) {
  if (!std::exchange(heap.memory().spill_state->told.has_announced, true)) {
    const std::string words = words_for(heap.heap().driver().device(), spilled_bytes, asked_bytes);
    heap.unlocked([&] { ignoring_errors([&] { have_printed(words); }); });
  }
  name_obstacle(heap);
}

void note_change(HeapMemory& memory) {
  Told& told = memory.spill_state->told;
  const Stats& now = memory.ledger.stats();
  told.heap = memory.ledger.tag();
  // The program may have reset the peaks.
  const bool is_peak =
      now.spilled_bytes > told.peak_bytes || now.peak_spilled_bytes < told.peak_bytes;
  if (std::exchange(told.spilled_bytes, now.spilled_bytes) != now.spilled_bytes || is_peak)
    record(told.heap, Op::Spilled, now.spilled_bytes);
  ignoring_errors([&] {
    if (is_peak) note_peak(memory);
    if (now.spilled_bytes > 0) show_sign_of_life(told);
  });
}

Json peak_of(const HeapMemory& memory) {
  std::set<StackId> known;
  const SpillState* state = memory.spill_state.get();
  return state != nullptr ? describe(state->told.at_peak, known) : describe({}, known);
}

void tell_of_failure(const std::string& cause) {
  constexpr int kMostLines = 3;
  static constinit std::atomic<int> lines{0};
  if (lines++ >= kMostLines) return;
  std::fprintf(stderr, "gpuheap: Some pages could not be moved, so spilling may be slow. %s\n",
               cause.c_str());
}

}  // namespace gpuheap::spill
