#include "pause/turn.hpp"

#include "driver/gpus.hpp"
#include "heap/locked_heap.hpp"
#include "heap/spill_hook.hpp"
#include "pause/caretaker.hpp"

namespace gpuheap {
namespace {

using enum Residence;
using Entry = PageTable::Entry;

std::mutex* one_at_a_time = new std::mutex;
bool stand_in_was_written = false;  // And the program has not been told.

// To wait for its device would make a context, where the program has ended its own or has had none.
bool is_dormant(const std::shared_ptr<Heap>& heap) {
  const Stats now = heap->stats();
  return heap->driver().lacks_context() &&
         now.held_bytes + now.paused_bytes + now.spilled_bytes == 0;
}

// A kernel on any GPU may use the pages of another.
std::vector<Driver*> devices_that_reach(const Runtime::Heaps& heaps) {
  std::set<Driver*> devices;
  for (const auto& heap : heaps) {
    devices.insert(&heap->driver());
    if (heap->driver().name() != "cuda") continue;
    for (const int device : gpus_in_use()) devices.insert(&open_driver("cuda", device));
  }
  return {devices.begin(), devices.end()};
}

void require_movable(Heap& heap) {
  if (!heap.stitching() && heap.stats().held_bytes > 0) {
    throw Error(
        "The heap is made of plain segments, whose memory cannot be taken from their addresses. "
        "That is so with --no-stitch, and between GPUs that cannot reach each other.");
  }
  if (heap.driver().name() == "cuda" && !are_calls_watched()) {
    throw Error(
        "gpuheap has no hooks in CUDA's driver here, and so cannot hold back new work. Start the "
        "job with `gpuheap run`, or call gpuheap.install().");
  }
  if (heap.driver().has_met_separate_context()) {
    throw Error("The program has made a CUDA context of its own, whose work cannot be waited for.");
  }
}

// Lets a heap that can spill resume on a device that has too little room.
struct Spillway {
  std::int64_t on_device;
  std::size_t on_host;

  Whereabouts place(std::size_t size) {
    on_device -= static_cast<std::int64_t>(size);
    if (on_device >= 0 || size > on_host) return {};
    on_host -= size;
    return kSpilled;
  }
};

void note_in_journal(Heap& heap) {
  if (!journal::active()) return;
  journal::note({.nbytes = heap.stats().paused_bytes,
                 .heap = heap.id(),
                 .device = static_cast<std::int16_t>(heap.driver().device()),
                 .op = Op::Paused});
}

// The gate's flags follow from where the pages are, whatever a move has done or failed to do.
void tell_gate_of_pages() {
  bool unmapped = false;
  bool stand_ins = false;
  bool asleep = false;
  for (const auto heaps = runtime().heaps(); const auto& heap : *heaps) {
    const LockedHeap locked(*heap);
    if (locked.memory_if_any() == nullptr) continue;
    for (const auto& [home, page] : locked.memory_if_any()->pages.table().all()) {
      unmapped |= page.handle == 0;
      stand_ins |= page.where.residence == StandIn;
      asleep |= page.where.reason == Reason::Job;
    }
  }
  gate::set(gate::kStandIns, stand_ins);
  gate::set(gate::kAsleep, asleep);
  gate::set(gate::kUnmapped, unmapped);
}

}  // namespace

Runtime::Heaps open_heaps() {
  Runtime::Heaps open = *runtime().heaps();
  std::erase_if(open, [](const auto& heap) { return heap->closed(); });
  return open;
}

std::vector<int> gpus_with_heaps() {
  std::vector<int> devices;
  for (const auto& heap : open_heaps()) {
    if (heap->driver().name() == "cuda") devices.push_back(heap->driver().device());
  }
  return devices;
}

Turn::Turn(Runtime::Heaps heaps) : lock_(*one_at_a_time), heaps_(std::move(heaps)) {
  std::erase_if(heaps_, is_dormant);
  for (const auto& heap : heaps_) paused_before_[heap.get()] = heap->stats().paused_bytes;
  standstill_ = std::make_unique<Standstill>(devices_that_reach(heaps_));
}

// A heap's observer may need the GIL, so it hears of the memory that was released only now.
Turn::~Turn() {
  moves_.clear();
  ignoring_errors(tell_gate_of_pages);
  standstill_.reset();
  lock_.unlock();
  for (const auto& heap : heaps_) {
    LockedHeap(*heap).hands_out_block();
    if (heap->stats().paused_bytes != paused_before_[heap.get()]) note_in_journal(*heap);
  }
}

void Turn::restart_in_child() { one_at_a_time = new std::mutex; }

void Turn::prepare(const Choice& choose) {
  Rollback give_up([&] { moves_.clear(); });
  for (const auto& heap : heaps_) {
    moves_.emplace_back(*heap).prepare(
        [&](Address home, const Entry& page) { return choose(*heap, home, page); });
    stand_in_was_written |= moves_.back().stand_in_was_written();
  }
  give_up.dismiss();
}

void Turn::move(const Choice& choose) {
  const Rollback end_moves([&] { moves_.clear(); });
  prepare(choose);
  for (Move& each : moves_) each.carry_out();
}

void Turn::release_idle_memory() {
  for (const auto& heap : heaps_) {
    LockedHeap locked(*heap);
    locked.wait_for_streams({locked.memory().timeline.now()}, [] { return false; });
    locked.memory().pools.release_idle(locked.unlocker());
    locked.held_changes().take_added();
  }
}

Paused Turn::pause(const Choice& choose) {
  for (const auto& heap : heaps_) require_movable(*heap);
  caretaker::note_pause();
  release_idle_memory();
  const Rollback release_what_was_not_needed(host_store::release_spares);

  Paused done;
  std::map<std::uint64_t, Whereabouts> before;  // By the page's serial.
  const auto choose_and_note = [&](Heap& heap, Address home, const Entry& page) {
    const Whereabouts to = choose(heap, home, page);
    if (to != page.where) before[page.serial] = page.where;
    return to;
  };
  // Content that was dropped cannot be brought back, so that is done last.
  const auto only_kept = [&](Heap& heap, Address home, const Entry& page) {
    const Whereabouts to = choose_and_note(heap, home, page);
    return to.residence == Blank ? Whereabouts{page.where.residence, page.where.reason} : to;
  };
  Rollback undo([&] {
    move([&](Heap& /*heap*/, Address /*home*/, const Entry& page) {
      return before.contains(page.serial) ? before.at(page.serial) : page.where;
    });
  });
  move(only_kept);
  move(choose);
  undo.dismiss();

  for (const auto& heap : heaps_) {
    LockedHeap locked(*heap);
    const HeapMemory& memory = locked.memory();
    done.outside_bytes += memory.ledger.outside_use().held_bytes;
    for (const auto& [home, page] : memory.pages.table().all()) {
      if (!before.contains(page.serial)) continue;
      (page.where == before.at(page.serial) ? done.shared_bytes
       : page.where.residence == Blank      ? done.dropped_bytes
                                            : done.saved_bytes) += page.size;
    }
  }
  return done;
}

void Turn::prepare_resume(const std::function<bool(Heap&, Address, const Entry&)>& resumes) {
  std::map<const Heap*, Spillway> spillways;
  const auto choose = [&](Heap& heap, Address home, const Entry& page) {
    if (page.where.on_device() || !resumes(heap, home, page)) return page.where;
    const auto spillway = spillways.find(&heap);
    return spillway != spillways.end() ? spillway->second.place(page.size) : Whereabouts{};
  };
  try {
    prepare(choose);
  } catch (const OutOfMemory&) {
    release_idle_memory();
    for (const auto& heap : heaps_) {
      LockedHeap locked(*heap);
      const HeapMemory& memory = locked.memory();
      if (memory.ledger.spill_size() == 0) continue;
      spillways[heap.get()] = {memory.pages.room_before_spilling(), memory.ledger.room_to_spill()};
    }
    prepare(choose);
  }
}

void Turn::finish_resume(KeepHostMemory keep) {
  const Rollback end_moves([&] { moves_.clear(); });
  const bool keeps = caretaker::decide_on_host_memory(keep);
  const auto carry_out = [&] {
    for (Move& each : moves_) each.carry_out();
    moves_.clear();
    for (const auto& heap : heaps_) {
      if (heap->stats().spilled_bytes > 0) spill_hook().adopt_spilled_pages(*heap);
    }
  };
  keeps ? carry_out() : host_store::release_spares_during(carry_out);
}

void Turn::require_unwritten_stand_ins() {
  if (std::exchange(stand_in_was_written, false)) {
    throw Error(
        "The memory has been resumed. But while it was paused, a kernel wrote to memory whose "
        "content had been dropped, through a pointer that was not among its arguments. Kernels "
        "that "
        "read such memory afterwards may have read those bytes in place of zeros.");
  }
}

}  // namespace gpuheap
