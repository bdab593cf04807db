// Work that is queued. The other calls of `Watcher` are in watcher_order.cpp.

#include "check/watcher.hpp"

#include <cstring>

#include "record/ring.hpp"

namespace gpuheap::check {
namespace {

using Kind = Work::Kind;
using Stage = Checked::Stage;

void add_suspect(std::vector<DeedId>& suspects, DeedId deed) {
  constexpr std::size_t kMostSuspects = 8;
  if (std::ranges::find(suspects, deed) != suspects.end()) return;
  // The first work on a block usually writes it, so it is the latest that makes way.
  if (suspects.size() == kMostSuspects) suspects.pop_back();
  suspects.push_back(deed);
}

bool is_timed(const Work& work) { return work.kind == Kind::Upload || work.kind == Kind::Download; }

template <class Item>
void add_once(std::vector<Item>& items, const Item& item) {
  if (std::ranges::find(items, item) == items.end()) items.push_back(item);
}

}  // namespace

// What `before` leaves for `after`.
struct Watcher::UnderWay {
  DeedId deed = kNoDeed;
  TrackId track = kNoTrack;
  std::vector<CheckedPtr> to_test;
  std::vector<CheckedPtr> live;
  std::vector<CheckedPtr> trapped;
  bool may_fault = false;
  std::int64_t began_ns = 0;

  // The vectors keep their memory, or each launch would allocate.
  void clear() {
    deed = kNoDeed;
    track = kNoTrack;
    may_fault = false;
    for (auto* blocks : {&to_test, &live, &trapped}) blocks->clear();
  }
};

Watcher::UnderWay& Watcher::under_way() {
  thread_local UnderWay own;
  return own;
}

void Watcher::before(const Work& work) noexcept {
  const StackId stack = current_stack(/*under_foreign_lock=*/true);
  UnderWay& now = under_way();
  now.clear();
  state_.run([&] {
    ++state_.coverage.watched_work;
    state_.copies.thread_went_on();
    now.deed = state_.deeds.id_of({work.kind, work.name, stack});
    const Namings& namings = blocks_named_by(work, now.deed);
    for (const Naming& naming : namings) naming.block->named = true;
    work.capture != kNoCapture ? note_capture(work.capture, namings) : prepare(work, namings);
  });
  if (work.waits && work.capture == kNoCapture) recorded(this_threads_event(), work.queue);
  if (is_timed(work)) now.began_ns = now_ns();
}

const Watcher::Namings& Watcher::blocks_named_by(const Work& work, DeedId deed) {
  namings_.clear();
  if (work.kind == Kind::Graph) {
    const auto graph = graphs_.find(work.graph);
    return graph != graphs_.end() ? graph->second : namings_;
  }
  for (const Word& word : work.words) {
    const CheckedPtr* block = state_.blocks.last_around(word.value);
    if (block == nullptr) continue;
    if ((*block)->stage == Stage::Live || is_worth_a_test(work, deed, word, **block)) {
      namings_.push_back({*block, deed, !word.may_be_stale, &word});
    }
  }
  for (const Rows* end : {&work.from, &work.to}) {
    if (CheckedPtr block = end->size() > 0 ? state_.blocks.around(end->address) : nullptr) {
      namings_.push_back({.block = std::move(block), .deed = deed, .rows = end});
    }
  }
  return namings_;
}

// Padding and unused slots hold a stale pointer on every turn of a loop, and each test costs a trap
// or a sweep of the whole block. So a slot that may be such gets only a few.
bool Watcher::is_worth_a_test(const Work& work, DeedId deed, const Word& word,
                              const Checked& freed) {
  constexpr int kTestsOfASlot = 3;
  const bool is_start = word.value == freed.layout.span.begin;
  if (!(is_start || freed.quarantined()) || work.capture != kNoCapture) return false;
  // In a small struct, a value beside its padding looks like an inner pointer.
  const bool is_pointer = word.is_whole_argument || (is_start && !word.may_be_stale);
  if (is_pointer || work.kind != Kind::Kernel || state_.options.precise) {
    return !Blocks::has_new_owner(freed, word.value);
  }
  int& tests = tests_of_slot_[std::uint64_t{deed} << 16 | word.slot];
  if (tests == kTestsOfASlot || Blocks::has_new_owner(freed, word.value)) return false;
  ++tests;
  return true;
}

// A graph's arguments show only now. Whatever is freed already can be nothing but a stale pointer.
void Watcher::note_capture(CaptureId capture, const Namings& namings) {
  Namings& graph = graphs_[capture];
  for (const Naming& naming : namings) {
    if (naming.block->stage != Stage::Live) continue;
    const auto known = std::ranges::find(graph, naming.block, &Naming::block);
    const Naming kept{naming.block, naming.deed, naming.sure};
    if (known == graph.end()) {
      graph.push_back(kept);
    } else if (naming.sure && !known->sure) {
      *known = kept;
    }
  }
}

void Watcher::prepare(const Work& work, const Namings& namings) {
  UnderWay& now = under_way();
  Track& track = state_.order.track(work.queue);
  if (work.kind == Kind::Kernel) track.queue.device = work.queue.device;
  now.track = track.now.track;
  const Moment moment = state_.order.advance(track);
  track.unfenced = true;
  state_.rounds.add_device(*work.queue.device);

  Batch first;
  if (state_.options.precise && work.kind == Kind::Kernel) {
    state_.quarantine.poison_latest_before(track, first);
  }
  for (const Naming& naming : namings) {
    Checked& block = *naming.block;
    if (block.stage != Stage::Live) {
      inspect_stale(work, naming, track, first);
      continue;
    }
    state_.races.judge_use(block, track);
    // Both drivers are done with pageable memory when the call returns.
    const bool is_host_side = (work.kind == Kind::Upload && naming.rows == &work.from) ||
                              (work.kind == Kind::Download && naming.rows == &work.to);
    if (!is_host_side) note_use(naming, moment);
    if (naming.rows != nullptr) {
      inspect_copy(work, naming, first);
      continue;
    }
    add_once(now.live, naming.block);
    if (!state_.options.precise || &block.driver() != work.queue.device) continue;
    add_once(now.to_test, naming.block);
    // The host may have written to it since its last function, which a device's memory is safe
    // from.
    if (work.kind == Kind::Function) first.test_zones(block);
  }
  state_.sweeps.send(first, work.queue);

  const bool closely = state_.options.precise || state_.options.guard_mode != GuardMode::RedZones;
  const bool on_gpu = work.kind == Kind::Kernel || work.kind == Kind::Graph;
  now.may_fault =
      on_gpu && (closely || !now.trapped.empty()) && state_.sweeps.knows(*track.queue.device);
  if (now.may_fault) state_.faults.begin(track, {now.deed, now.live, now.trapped});
}

void Watcher::note_use(const Naming& naming, Moment moment) {
  Checked& block = *naming.block;
  const auto same_track = [&](const Use& use) {
    return use.moment.track == moment.track && use.sure == naming.sure;
  };
  std::erase_if(block.uses, [&](const Use& use) {
    return same_track(use) || state_.order.known_done(use.moment);
  });
  block.uses.push_back({moment, naming.deed, naming.sure});
  if (naming.rows == nullptr) add_suspect(block.given_to, naming.deed);
}

void Watcher::inspect_copy(const Work& work, const Naming& naming, Batch& first) {
  Checked& block = *naming.block;
  const Span own = block.layout.span;
  const Rows& rows = *naming.rows;
  const Span touched = rows.span();
  if (touched.begin < own.begin || touched.end > own.end) {
    const Span beyond = touched.begin < own.begin
                            ? Span{touched.begin, std::min(touched.end, own.begin)}
                            : Span{std::max(touched.begin, own.end), touched.end};
    const char* what = &rows == &work.from        ? "overread"
                       : beyond.begin < own.begin ? "underrun"
                                                  : "overrun";
    return state_.evidence.add({what, &block, beyond, naming.deed});
  }
  Span& written = block.written;
  if (&rows == &work.to) {
    const Address end = rows.has_gaps() ? rows.row(rows.height) : touched.end;  // With its padding.
    written = {written.size() > 0 ? std::min(written.begin, touched.begin) : touched.begin,
               std::max(written.end, end)};
  }
  if (work.kind == Kind::Download && &block.driver() == work.queue.device) {
    first.probe_download(block, rows, naming.deed);
  }
}

// A copy is proof. A kernel's argument is not, so the block's poison is tested after the launch,
// and the pointer leads to a trap during it.
void Watcher::inspect_stale(const Work& work, const Naming& naming, Track& track, Batch& first) {
  UnderWay& now = under_way();
  Checked& block = *naming.block;
  if (block.stage == Stage::Captured || block.heap == nullptr) return;
  if (naming.rows != nullptr) {
    const char* what = naming.rows == &work.to ? "stale-write" : "stale-read";
    return state_.evidence.add({what, &block, naming.rows->span(), naming.deed});
  }
  if (work.kind == Kind::Graph) {
    state_.evidence.add({.what = "replay",
                         .block = &block,
                         .bytes = block.layout.span,
                         .culprit = now.deed,
                         .sure = naming.sure,
                         .earlier = naming.deed});
  } else if (naming.word->place != nullptr && naming.word->value == block.layout.span.begin) {
    const Address trap = state_.faults.trap_for(naming.word->value, *work.queue.device);
    std::memcpy(naming.word->place, &trap, sizeof trap);
    add_once(now.trapped, naming.block);
    if (trap != naming.word->value) return;
  }
  if (!block.quarantined()) return;
  add_suspect(block.given_to_after_free, now.deed);
  const bool is_new = std::ranges::find(now.to_test, naming.block) == now.to_test.end();
  if (is_new && &block.driver() == work.queue.device &&
      state_.quarantine.poison_before(block, track, first)) {
    state_.quarantine.was_swept_on(block, track);
    // Stale pointers are common, and blocks large. This one is tested when it leaves in any case.
    if (naming.sure || state_.options.precise) now.to_test.push_back(naming.block);
  }
}

void Watcher::after(const Work& work, bool queued) noexcept {
  UnderWay& now = under_way();
  const std::int64_t took = is_timed(work) ? now_ns() - now.began_ns : 0;
  std::optional<Content> content;
  if (queued && work.capture == kNoCapture) {
    if (work.kind == Kind::Upload) content = Content::of(work.from);
    if (work.kind == Kind::Download && work.waits) content = Content::of(work.to);
  }
  if (content && !content->hash) {
    bool may_repeat = false;
    state_.run([&] { may_repeat = state_.copies.has_seen_the_like(*content); });
    if (may_repeat || work.kind == Kind::Download) content->hash_in_full();
  }
  state_.run([&] {
    // Another thread may have destroyed the stream, or stopped the watch.
    if (Track* track = state_.order.find(now.track)) conclude(work, queued, *track);
    if (content && work.kind == Kind::Upload) state_.copies.uploaded({now.deed, *content, took});
    if (content && work.kind != Kind::Upload) state_.copies.downloaded({now.deed, *content, took});
    if (work.kind == Kind::Download && !work.waits) state_.copies.will_download_to(work.to.address);
    if (queued && work.pageable) state_.copies.was_not_asynchronous(now.deed, work.to.size(), took);
  });
  now.clear();
  if (queued && work.waits && work.capture == kNoCapture) saw_done(this_threads_event());
}

void Watcher::conclude(const Work& work, bool queued, Track& track) {
  const UnderWay& now = under_way();
  track.unfenced = true;  // Another thread's fence may have come before the work itself.
  if (now.may_fault) state_.faults.end(track, queued);
  Batch last;
  for (const CheckedPtr& block : now.to_test) {
    if (!queued || block->stage > Stage::Poisoned) continue;
    const bool was_live = std::ranges::find(now.live, block) != now.live.end();
    was_live ? last.test_zones(*block, now.deed) : last.test_body(*block, now.deed);
    if (block->quarantined()) state_.quarantine.was_swept_on(*block, track);
  }
  state_.sweeps.send(last, work.queue);
  state_.sweeps.read_logs();
}

}  // namespace gpuheap::check
