#pragma once

#include <cstring>

#include "check/references.hpp"
#include "check/state.hpp"

namespace gpuheap::check {

// What a thread remembers between the start and the end of a call that queues work.
struct WorkUnderWay {
  CallSiteId site = kNoCallSite;
  TrackId track = kNoTrack;
  std::vector<CheckedPtr> to_test;
  std::vector<CheckedPtr> live;  // Left empty for a routine launch.
  std::vector<CheckedPtr> trapped;
  Sampler::Subjects sampled;
  Meetings meetings;
  std::vector<Ticket> awaited;  // The thread waits for these before it goes on: see `Turns`.
  bool is_among_first = false;  // Of its site.
  bool may_fault = false;
  bool stands_alone = false;  // See `Faults`.
  std::int64_t began_ns = 0;

  // The vectors keep their capacity, so that a launch allocates nothing.
  void clear() {
    site = kNoCallSite;
    track = kNoTrack;
    may_fault = stands_alone = false;
    sampled.clear();
    meetings.clear();
    awaited.clear();
    for (auto* blocks : {&to_test, &live, &trapped}) blocks->clear();
  }
};

// Checks one piece of work against the blocks that it refers to, and queues sweeps around it.
class WorkCheck {
 public:
  WorkCheck(State& state, const Work& work, WorkUnderWay& now)
      : state_(state), work_(work), now_(now) {}

  void before(const References& references) {
    Track& track = state_.order.track(work_.queue);
    now_.track = track.now.track;
    const Moment moment = state_.order.advance(track);
    track.unfenced = true;
    ++track.calls_under_way;
    state_.rounds.add_device(*work_.queue.device);
    if (now_.is_among_first && state_.kind == DriverKind::Cuda) {
      track.is_foreign |= work_.queue.device->streams().current_context() != Context::Primary;
    }
    author_ = state_.library_streams.author_of(work_, now_.site, now_.is_among_first);
    samples_all_ =
        state_.hears_of_all_work() && !references.empty() &&
        (now_.is_among_first || state_.options.precise || state_.sampler.is_asked_for(now_.site));

    if (state_.options.precise && work_.kind == Kind::Kernel && state_.progress.has_room(track)) {
      state_.quarantine.poison_latest_before(track, batch_);
    }
    for (const Reference& each : references) {
      each.block->stage == Stage::Live ? check_live(each, track, moment) : check_freed(each, track);
    }
    send_batch(track);
    now_.stands_alone = is_on_gpu() && state_.faults.stands_alone(is_risky(references));
    for (const Reference& each : references) {
      if (!now_.stands_alone && !state_.options.precise) break;
      if (each.block->stage == Stage::Live && each.rows == nullptr) add_once(now_.live, each.block);
    }
    for (const Meeting& each : now_.meetings) {
      if (!each.apart) now_.awaited.push_back(each.earlier_done);
    }
  }

  // Follows `before` and its wait.
  void begin() {
    now_.awaited.clear();
    Track* track = state_.order.find(now_.track);
    if (track == nullptr) return;
    state_.live_races.note_who_is_done(now_.meetings);
    // The stream may have been given a wait that nobody saw, and a footprint must begin after it.
    if (!now_.sampled.empty()) track->ends_in_mark = false;
    if (is_on_gpu()) {
      const bool alone = now_.stands_alone;
      Faults::Launch launch{now_.site};
      if (alone) launch = {now_.site, now_.live, now_.trapped};
      now_.may_fault = state_.faults.begin(*track, std::move(launch), alone);
    }
    const bool is_copy = !is_on_gpu() && work_.kind != Kind::Function;
    if (!now_.sampled.empty()) state_.sampler.begin(now_.sampled, *track, is_copy);
  }

  void after(bool queued) {
    Track* track = state_.order.find(now_.track);
    if (track == nullptr) return;  // The work was captured, or another thread ended the track.
    track->unfenced = true;        // Another thread's fence may have come before the work itself.
    track->ends_in_mark = false;
    --track->calls_under_way;
    if (!now_.sampled.empty()) state_.sampler.end(now_.sampled, *track, queued);
    if (now_.may_fault) state_.faults.end(*track, now_.stands_alone, queued);
    if (queued && work_.seems_to_wait) state_.signals.may_be_known(*track);
    if (!queued) now_.meetings.clear();
    const auto may_yet_go_first = [&](auto& each) {
      return state_.live_races.may_yet_go_first(each);
    };
    if (std::ranges::any_of(now_.meetings, may_yet_go_first)) {
      now_.awaited.push_back(state_.progress.mark_if_room(*track));
    }
    for (const CheckedPtr& block : now_.to_test) {
      if (!queued || block->stage > Stage::Poisoned) continue;
      const bool was_live = contains(now_.live, block);
      was_live ? batch_.test_zones(*block, now_.site) : batch_.test_body(*block, now_.site);
      if (block->quarantined()) state_.quarantine.was_swept_on(*block, *track);
    }
    send_batch(*track);
    state_.sweeps.read_logs();
    state_.read_samples();
  }

  // Follows `after` and its wait.
  void finish() {
    if (now_.meetings.empty()) return;
    state_.live_races.admit(now_.meetings, now_.awaited.empty() ? Ticket{} : now_.awaited.front());
  }

 private:
  using Kind = Work::Kind;

  // A mark goes first, by which the sweeps are counted.
  void send_batch(Track& track) {
    if (batch_.empty()) return;
    state_.progress.mark(track);
    state_.progress.send(batch_, track);
  }

  void check_live(const Reference& reference, Track& track, Moment moment) {
    Checked& block = *reference.block;
    state_.races.judge_use(block, track);
    // Both drivers are done with pageable memory when the call returns.
    const bool is_host_side = (work_.kind == Kind::Upload && reference.rows == &work_.from) ||
                              (work_.kind == Kind::Download && reference.rows == &work_.to);
    if (!is_host_side) note_use(reference, track, moment);
    if (reference.rows != nullptr) return check_copy(block, *reference.rows, reference.site, track);
    if (!state_.options.precise || &block.driver() != work_.queue.device) return;
    if (!state_.progress.has_room(track)) return;
    add_once(now_.to_test, reference.block);
    // The program itself can write to host memory, and the function must not be blamed for that.
    if (work_.kind == Kind::Function) batch_.test_zones(block);
  }

  [[nodiscard]] bool is_on_gpu() const {
    return work_.kind == Kind::Kernel || work_.kind == Kind::Graph;
  }

  [[nodiscard]] bool is_risky(const References& references) const {
    return now_.is_among_first || state_.options.precise || !now_.trapped.empty() ||
           !now_.sampled.empty() || std::ranges::any_of(references, [](const Reference& each) {
             return each.block->stage == Stage::Live && each.block->layout.slot.size() > 0;
           });
  }

  void note_use(const Reference& reference, const Track& track, Moment moment) {
    Checked& block = *reference.block;
    const Word* word = reference.word;
    Use use{.moment = moment,
            .site = work_.kind == Kind::Graph ? now_.site : reference.site,
            .sure = reference.sure,
            .touches = reference.sure || (word != nullptr && word->is_whole_argument),
            .is_copy = reference.rows != nullptr,
            .writes = reference.rows == &work_.to,
            .author = author_,
            .reach = reference.reach,
            .slot = word != nullptr ? std::optional(word->slot) : std::nullopt,
            .pointer = reference.address,
            .rows = reference.rows != nullptr ? *reference.rows
                                              : Rows{reference.address, reference.extent}};
    if (state_.hears_of_all_work() && block.layout.span.contains(use.pointer)) {
      look_for_races(reference.block, use, track);
    }
    block.add_use(std::move(use), state_.order);
    if (reference.rows == nullptr) add_suspect(block.given_to, reference.site);
  }

  // Gives the use its footprint, if it needs one.
  void look_for_races(const CheckedPtr& block, Use& use, const Track& track) {
    constexpr std::size_t kMostUnsuspected = 128;
    const std::size_t known = now_.meetings.size();
    const bool has_company = state_.live_races.meet(block, use, track, now_.meetings);
    const bool is_wanted =
        now_.meetings.size() > known || (samples_all_ && now_.sampled.size() < kMostUnsuspected);
    if (!is_wanted || only_reads(use)) return;
    use.footprint = state_.sampler.footprint_in(now_.sampled, block, use);
    if (has_company) use.footprint->ran_beside(nullptr);
    for (Meeting& each : std::span(now_.meetings).subspan(known)) {
      each.later.footprint = use.footprint;
    }
  }

  void check_copy(Checked& block, const Rows& rows, CallSiteId site, Track& track) {
    const Span own = block.layout.span;
    const Span touched = rows.span();
    if (touched.begin < own.begin || touched.end > own.end) {
      const bool under = touched.begin < own.begin;
      const Span beyond = under ? Span{touched.begin, std::min(touched.end, own.begin)}
                                : Span{std::max(touched.begin, own.end), touched.end};
      const char* what = &rows == &work_.from ? "overread" : under ? "underrun" : "overrun";
      return state_.evidence.add({what, &block, beyond, site});
    }
    Span& written = block.written;
    if (&rows == &work_.to) {
      const Address end = rows.has_gaps() ? rows.row(rows.height) : touched.end;  // With padding.
      written = {written.size() > 0 ? std::min(written.begin, touched.begin) : touched.begin,
                 std::max(written.end, end)};
    }
    if (work_.kind == Kind::Download && &block.driver() == work_.queue.device &&
        state_.progress.has_room(track)) {
      batch_.probe_download(block, rows, site);
    }
  }

  // A copy that refers to a freed block is an error, but a kernel may ignore its argument. So the
  // pointer leads to a trap during the launch, or the block's poison is tested after it.
  void check_freed(const Reference& reference, Track& track) {
    const auto& [freed, site, sure, reach, address, extent, word, rows] = reference;
    Checked& block = *freed;
    if (block.stage == Stage::Captured || block.heap == nullptr) return;
    if (rows != nullptr) {
      const char* what = rows == &work_.to ? "stale-write" : "stale-read";
      return state_.evidence.add({what, &block, rows->span(), site});
    }
    if (work_.kind == Kind::Graph) {
      state_.evidence.add({"replay", &block, block.layout.span, now_.site, {}, sure, site});
    } else if (word->place != nullptr &&
               (address == block.layout.span.begin ||
                (reach != Reach::Anywhere && block.layout.span.contains(address)))) {
      const Address trap = state_.faults.trap_for(word->value, *work_.queue.device);
      std::memcpy(word->place, &trap, sizeof trap);
      add_once(now_.trapped, freed);
      if (trap != word->value) return;
    }
    if (!block.quarantined()) return;
    add_suspect(block.given_to_after_free, now_.site);
    if (!contains(now_.to_test, freed) && &block.driver() == work_.queue.device &&
        state_.progress.has_room(track) && state_.quarantine.poison_before(block, track, batch_)) {
      state_.quarantine.was_swept_on(block, track);
      // Leftover pointers are common, so an unsure one is tested only when the block leaves.
      if (sure || state_.options.precise) now_.to_test.push_back(freed);
    }
  }

  static void add_suspect(std::vector<CallSiteId>& suspects, CallSiteId site) {
    constexpr std::size_t kMostSuspects = 8;
    if (contains(suspects, site)) return;
    // The first work on a block usually writes it, so a full list drops its latest suspect.
    if (suspects.size() == kMostSuspects) suspects.pop_back();
    suspects.push_back(site);
  }

  State& state_;
  const Work& work_;
  WorkUnderWay& now_;
  Batch batch_;
  Author author_ = Author::Program;
  bool samples_all_ = false;
};

}  // namespace gpuheap::check
