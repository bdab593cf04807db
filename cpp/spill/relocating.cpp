#include "spill/relocating.hpp"

#include "pause/turn.hpp"
#include "spill/idle_pages.hpp"
#include "spill/telling.hpp"

namespace gpuheap::spill {
namespace {

using namespace std::chrono_literals;

// The device's work may be waiting for the caller's next step, so no wait is without an end.
constexpr Clock::duration kPatience = 4s;
constexpr Clock::duration kAfterWaitingInVain = 60s;

void stop_waiting_for_a_while(HeapMemory& memory) {
  state_of(memory)->no_waiting_until = Clock::now() + kAfterWaitingInVain;
}

bool has_waited_in_vain(const HeapMemory& memory) {
  return memory.spill_state != nullptr && Clock::now() < memory.spill_state->no_waiting_until;
}

bool comes_to_a_halt(Heap& heap, Standstill& standstill, Need need) {
  if (gate::has(gate::kHeld | gate::kAsleep)) return false;
  if (heap.driver().memory().is_host_memory()) return true;
  if (standstill.any_capture_is_open()) return false;
  if (need == Need::IfIdle) return standstill.wait(20ms);
  // Each thread that was queued for its turn would otherwise wait as long as the first.
  if (need == Need::Now && has_waited_in_vain(LockedHeap(heap).memory())) return false;
  Rollback in_vain([&] { stop_waiting_for_a_while(LockedHeap(heap).memory()); });
  standstill.require(kPatience);
  in_vain.dismiss();
  return true;
}

// `measure_room` is called when the heap is the mover's alone, so its answer stays true.
void move_within(Turn& turn, Heap& heap, const std::set<Address>& homes, Whereabouts from,
                 Whereabouts to, const auto& measure_room) {
  if (homes.empty()) return;
  HeapMemory& memory = LockedHeap(heap).memory();
  std::optional<std::int64_t> room;
  turn.move([&](Heap& /*same*/, Address home, const PageTable::Entry& page) {
    if (page.where != from || !homes.contains(home)) return page.where;
    if (!room) room = measure_room(memory);
    // Nothing would bring back a page that left after the episode's end.
    const SpillState& state = *memory.spill_state;
    const bool stays = to.is_spilled() && (!state.episode || state.staying.contains(page.serial));
    if (stays || std::cmp_greater(page.size, *room)) return page.where;
    *room -= static_cast<std::int64_t>(page.size);
    return to;
  });
}

// An idle alias would be mapped anew for nothing. But even on an idle device, a graph may name one.
void prepare_heap(Heap& heap, const Plan& plan) {
  LockedHeap locked(heap);
  wait_for_freed_blocks(locked);
  HeapMemory& memory = locked.memory();
  std::set<Span> moving;
  for (const auto* homes : {&plan.leaving, &plan.returning}) {
    for (const Address home : *homes) moving.insert({home, home + kGranule});
  }
  Aliases& aliases = memory.pages.aliases();
  const auto is_unused = [](const Alias* alias) {
    return alias->epoch <= alias->stream->horizon();
  };
  if (std::ranges::all_of(aliases.idle(), is_unused))
    aliases.drop_showing(std::vector(moving.begin(), moving.end()));
  locked.held_changes().take_added();
}

void release_idle_pages_for(Heap& heap, std::size_t nbytes) {
  LockedHeap locked(heap);
  HeapMemory& memory = locked.memory();
  const std::int64_t missing =
      static_cast<std::int64_t>(nbytes) - memory.pages.room_before_spilling();
  if (missing > 0) release_idle_pages(memory, {}, missing);
  locked.held_changes().take_added();
}

void carry_out(Heap& heap, const Plan& plan, Need need) {
  Runtime::Heaps own = *runtime().heaps();
  std::erase_if(own, [&](const auto& each) { return each.get() != &heap; });
  if (own.empty()) return;
  const Waiting waiting;
  Turn turn(own);
  if (!comes_to_a_halt(heap, turn.standstill(), need)) return;
  if (!heap.driver().memory().is_host_memory() || !plan.returning.empty()) prepare_heap(heap, plan);
  move_within(turn, heap, plan.leaving, {}, kSpilled,
              [](const HeapMemory& memory) { return memory.ledger.room_to_spill(); });
  if (!plan.returning.empty()) release_idle_pages_for(heap, plan.returning_bytes);
  move_within(turn, heap, plan.returning, kSpilled, {},
              [](const HeapMemory& memory) { return memory.pages.room_before_spilling(); });
}

}  // namespace

Plan::Plan(const Survey::Findings& to_spill, const Survey::Findings& to_bring_back)
    : returning_bytes(bytes_of(to_bring_back)) {
  for (const Survey::Finding* page : to_spill) leaving.insert(page->home);
  for (const Survey::Finding* page : to_bring_back) returning.insert(page->home);
}

const char* obstacle_to_relocating(Driver& driver) {
  if (driver.name() == "cuda" && !are_calls_watched()) {
    return "gpuheap has no hooks in CUDA's driver here. Start the job with `gpuheap run`, or call "
           "gpuheap.install() before CUDA starts.";
  }
  if (driver.has_met_separate_context())
    return "The program has made a CUDA context of its own, whose work cannot be waited for.";
  if (allocation_hook(driver) != nullptr)
    return "The checker is on, and its own work cannot be held back.";
  return nullptr;
}

// A thread that captures must not even queue for a turn, since whoever has that may be waiting for
// the capture's end.
bool can_relocate(LockedHeap& heap, Need need) {
  Driver& driver = heap.heap().driver();
  const bool sees_all_work = obstacle_to_relocating(driver) == nullptr;
  return state_in_episode(heap) != nullptr && sees_all_work && !gate::is_inside() &&
         !HostFunction::running() &&
         (driver.memory().is_host_memory() || !driver.captures().any_open()) &&
         (need != Need::Now || !has_waited_in_vain(heap.memory()));
}

bool relocate(LockedHeap& heap, const Plan& plan, Need need) {
  if ((plan.leaving.empty() && plan.returning.empty()) || !can_relocate(heap, need)) return false;
  const std::uint64_t moved_before = heap.memory().ledger.stats().moved_bytes;
  heap.unlocked([&] {
    try {
      carry_out(heap.heap(), plan, need);
    } catch (const Error& error) {
      if (const bool is_open = LockedHeap(heap.heap()).state().open(); is_open)
        tell_of_failure(error.what());
    }
  });
  HeapMemory& memory = heap.memory();
  refresh_uses(memory);
  note_change(memory);
  return memory.ledger.stats().moved_bytes != moved_before;
}

bool wait_for_freed_blocks(LockedHeap& heap, const std::function<bool()>& done) {
  const bool may_wait = !has_waited_in_vain(heap.memory());
  const LockedHeap::Wait wait{heap.memory().timeline.now(), Timeline::Reach::Device,
                              Clock::now() + (may_wait ? kPatience : 0s)};
  const LockedHeap::Outcome outcome = heap.wait_for_streams(wait, [&] { return done && done(); });
  if (outcome == LockedHeap::Outcome::TimedOut && may_wait) stop_waiting_for_a_while(heap.memory());
  return outcome == LockedHeap::Outcome::Done;
}

}  // namespace gpuheap::spill
