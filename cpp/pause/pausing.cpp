#include "pause/pausing.hpp"

#include "heap/tags.hpp"
#include "record/work_observer.hpp"

namespace gpuheap {
namespace {

using enum Residence;
using Entry = PageTable::Entry;

// The checker has work of its own, which does not pass the gate. So no page may move under it.
bool is_checked() {
  return std::ranges::any_of(
      open_heaps(), [](const auto& heap) { return allocation_hook(heap->driver()) != nullptr; });
}

// The program's results must be those of a real pause.
Paused imitate_pause(const Turn& turn, const std::optional<std::string>& name) {
  const auto is_dropped = [&](const Tag& tag) {
    return !tag.keeps_content && name.value_or(tag.name) == tag.name;
  };
  const Unwatched own_calls;
  Paused done;
  for (const auto& heap : turn.heaps()) {
    for (const Span block : tagged_blocks(*heap, is_dropped)) {
      heap->driver().copies().fill(Rows{block.begin, block.size()}, 0, kDefaultStream);
    }
    heap->driver().streams().synchronize(kDefaultStream);
    done.outside_bytes += heap->stats().held_bytes;
  }
  return done;
}

// The program's own call waits like any other while the job is held from outside.
auto in_own_turn(const Runtime::Heaps& heaps, Standstill::Duration patience, const auto& act) {
  HostFunction::forbid("pause or resume");
  const Waiting waiting;
  for (;; gate::wait_while_held()) {
    Turn turn(heaps);
    if (gate::has(gate::kHeld)) continue;
    turn.standstill().require(patience);
    return act(turn);
  }
}

}  // namespace

// After a pause by tag the program goes on with other work, which needs host pages in place anyway.
Paused pause(const Runtime::Heaps& heaps, const std::optional<std::string>& tag,
             Standstill::Duration patience) {
  if (tag) require_used_tag(*tag);
  const Paused done = in_own_turn(heaps, patience, [&](Turn& turn) {
    if (is_checked()) return imitate_pause(turn, tag);
    const TaggedRanges tagged(turn.heaps());
    return turn.pause([&](Heap& heap, Address home, const Entry& page) -> Whereabouts {
      const Tag* own = tagged.at(home);
      const bool is_meant = !tag || (own != nullptr && own->name == *tag);
      if (!is_meant || page.where.reason == Reason::Program) return page.where;
      if (own != nullptr && !own->keeps_content) return {Blank, Reason::Program};
      // The job goes on after a pause by tag, and spilled pages would return into the room it left.
      if (page.where.is_spilled() && !tag) return page.where;
      if (page.where.residence != Device) return {page.where.residence, Reason::Program};
      return {tag || heap.driver().memory().is_host_memory() ? Host : Saved, Reason::Program};
    });
  });
  for (const auto& heap : heaps) {
    if (WorkObserver* checker = work_observer(kind_of(heap->driver()))) checker->waited_for_all();
  }
  return done;
}

void resume(const Runtime::Heaps& heaps, const std::optional<std::string>& tag, KeepHostMemory keep,
            Standstill::Duration patience) {
  if (tag) require_used_tag(*tag);
  const auto is_paused = [](const auto& heap) { return heap->stats().paused_bytes > 0; };
  const bool releases = keep == false && host_store::spare_bytes() > 0;
  if (!releases && std::ranges::none_of(heaps, is_paused)) return;
  in_own_turn(heaps, patience, [&](Turn& turn) {
    const TaggedRanges tagged(turn.heaps());
    turn.prepare_resume([&](Heap& /*heap*/, Address home, const Entry& page) {
      const Tag* own = tagged.at(home);
      if (page.where.is_spilled()) return false;
      return !tag || (own != nullptr && own->name == *tag && page.where.reason == Reason::Program);
    });
    turn.finish_resume(keep);
    Turn::require_unwritten_stand_ins();
  });
}

Paused put_to_sleep(Turn& turn) {
  if (is_checked()) throw Error("A job cannot be paused while it is being checked.");
  return turn.pause([](Heap& heap, Address /*home*/, const Entry& page) -> Whereabouts {
    if (page.where.residence != Device) return page.where;
    return {heap.driver().memory().is_host_memory() ? Host : Saved, Reason::Job};
  });
}

void prepare_waking(Turn& turn) {
  turn.prepare_resume([](Heap& /*heap*/, Address /*home*/, const Entry& page) {
    return page.where.reason == Reason::Job;
  });
}

}  // namespace gpuheap
