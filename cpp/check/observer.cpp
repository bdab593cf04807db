#include "check/host_side.hpp"
#include "check/per_thread.hpp"
#include "check/throttle.hpp"
#include "record/ring.hpp"

namespace gpuheap::check {
namespace {

using Kind = Work::Kind;

const PerThread<WorkUnderWay> under_way;

bool is_timed(const Work& work) { return work.kind == Kind::Upload || work.kind == Kind::Download; }

class Observer final : public WorkObserver {
 public:
  explicit Observer(State& state) : state_(state) {}

  void before(const Work& work) noexcept override {
    const StackId stack = current_stack(/*under_foreign_lock=*/true);
    WorkUnderWay& now = *under_way;
    now.clear();
    if (work.capture == kNoCapture) throttle_.await_room_on(work.queue);
    state_.run([&] {
      ++state_.coverage.watched_work;
      for (const TrackId id : state_.order.find_abandoned()) forget(*state_.order.find(id));
      state_.copies.thread_went_on();
      now.site = state_.call_sites.id_of({work.kind, work.name, stack});
      now.is_among_first = state_.call_sites.is_among_first(now.site);
      const References& references = finder_.find(work, now.site);
      if (now.is_among_first) look_for_unchecked_memory(work);
      for (const Reference& reference : references) reference.block->named = true;
      state_.lost_blocks.note_work(work, references, state_.coverage.blocks);
      state_.coverage.met_opaque_work |= !finder_.can_see_into(work);
      if (work.capture != kNoCapture) {
        open_captures_.try_emplace(work.capture, Seen::Whole);
        host_side_.note_capture(work);
        return finder_.note_capture(work.capture, references);
      }
      if (work.kind == Kind::Graph && graphs_hide_order_) {
        state_.signals.has_hidden_order(state_.order.track(work.queue));
      }
      WorkCheck check(state_, work, now);
      check.before(references);
      host_side_.will_run(work, now);
      if (now.awaited.empty()) check.begin();
    });
    if (!now.awaited.empty()) {
      turns_.await(now.awaited);
      state_.run([&] { WorkCheck(state_, work, now).begin(); });
    }
    if (work.waits && work.capture == kNoCapture) recorded(this_threads_event(), work.queue);
    if (is_timed(work)) now.began_ns = now_ns();
  }

  void after(const Work& work, bool queued) noexcept override {
    WorkUnderWay& now = *under_way;
    const std::int64_t took = is_timed(work) ? now_ns() - now.began_ns : 0;
    const bool runs = queued && work.capture == kNoCapture;
    const std::optional<Content> content = runs ? host_content_of(work) : std::nullopt;
    state_.run([&] {
      WorkCheck check(state_, work, now);
      check.after(queued);
      if (now.awaited.empty()) check.finish();
      if (runs && work.kind == Kind::Upload) state_.lost_blocks.note_addresses_in(work.from);
      CopyAdvisor& copies = state_.copies;
      if (content && work.kind == Kind::Upload) copies.uploaded({now.site, *content, took});
      if (content && work.kind != Kind::Upload) copies.downloaded({now.site, *content, took});
      if (work.kind == Kind::Download && !work.waits) copies.will_download_to(work.to.address);
      if (queued && work.pageable) copies.was_not_asynchronous(now.site, work.to.size(), took);
    });
    if (!now.awaited.empty()) {
      turns_.await(now.awaited);
      state_.run([&] { WorkCheck(state_, work, now).finish(); });
    }
    now.clear();
    if (runs && work.waits) saw_done(this_threads_event());
  }

  void recorded(Address event, Queue queue) noexcept override {
    state_.run([&] {
      if (event == this_threads_event()) {
        state_.copies.thread_waits();
        state_.compare_before_a_wait();
      }
      state_.order.record(event, queue);
    });
  }

  void waits_for(Address event, Queue queue) noexcept override {
    state_.run([&] { state_.order.wait(event, queue); });
  }

  void will_await_event() noexcept override {
    state_.run([&] { state_.compare_before_a_wait(); });
  }

  void waited_for_all() noexcept override {
    state_.run([&] {
      state_.host_races.compare_all();
      state_.signals.all_may_be_known();
    });
  }

  void saw_done(Address event) noexcept override {
    state_.run([&] {
      state_.order.saw_done(event);
      state_.sweeps.read_logs();
      state_.read_samples();
      state_.host_races.settle();
      // On the host driver the program may now write to a freed block that this wait has left idle.
      if (state_.kind == DriverKind::Host) state_.quarantine.advance(Keep::WhatFits);
    });
  }

  void stream_made(StreamHandle stream, bool by_library) noexcept override {
    // The lock's holder may be waiting for a stream that waits for this thread.
    ignoring_errors([&] {
      state_.run_later(
          [this, stream, by_library] { state_.library_streams.made(stream, by_library); });
    });
  }

  void will_destroy(Queue queue) noexcept override {
    state_.run([&] {
      if (const Track* track = state_.order.find(queue)) forget(*track);
    });
  }

  void will_queue_host_function() noexcept override { state_.streams_call_host = true; }

  void will_signal(Queue queue, const Signal& signal) noexcept override {
    const bool is_function = signal.kind == Signal::Kind::Function;
    const StackId stack = is_function ? current_stack(/*under_foreign_lock=*/true) : kNoStack;
    if (signal.capture == kNoCapture) throttle_.await_room_on(queue);
    state_.run([&] {
      host_side_.will_signal(queue, signal, stack);
      if (signal.capture == kNoCapture) return;
      open_captures_.try_emplace(signal.capture, Seen::Whole);
      finder_.note_capture(signal.capture, {});
    });
  }

  void has_hidden_order(Queue queue) noexcept override {
    state_.run([&] {
      if (queue.stream == kEveryStream) {
        graphs_hide_order_ = true;
      } else {
        state_.signals.has_hidden_order(state_.order.track(queue));
      }
    });
  }

  void pinned_taken(Span block) noexcept override {
    state_.run([&] { state_.host_races.reused(block); });
  }

  void pinned_freed(Span block, Library library, bool kept) noexcept override {
    if (HostFunction::running()) return;  // It follows its stream's work, and must take no lock.
    const StackId stack = kept ? kNoStack : current_stack();
    state_.run([&] { state_.host_races.freed(block, library, kept, stack); });
  }

  void will_unpin(Address buffer) noexcept override {
    state_.run([&] { state_.host_races.will_unpin(buffer); });
  }

  void handle_made(Address any_address) noexcept override {
    state_.run([&] { state_.lost_blocks.keep_for_good(any_address); });
  }

  void driver_gave_memory(bool managed) noexcept override {
    Coverage& coverage = state_.coverage;
    state_.run([&] { (managed ? coverage.met_managed_memory : coverage.met_other_memory) = true; });
  }

  void count_captures(int more) noexcept override {
    state_.run([&] { state_.rounds.count_captures(more); });
  }

  void graph_made(Address graph, Address from) noexcept override {
    state_.run([&] {
      if (graph == 0) return forget_graphs();
      const auto capture = open_captures_.find(from);
      const bool is_partial = capture != open_captures_.end() && capture->second == Seen::InPart;
      finder_.copy_graph(graph, is_partial ? 0 : from);
      host_side_.copy_graph(graph, is_partial ? 0 : from);
      open_captures_.erase(graph);
      if (from == 0) state_.order.forget_event(graph);  // Another graph may get its handle.
    });
  }

  void driver_will_free(Address address) noexcept override {
    const StackId stack = current_stack();
    state_.run([&] {
      const CheckedPtr block = state_.blocks.around(address);
      if (block != nullptr) state_.blame_call(stack, "driver-free", block, {address, address + 1});
    });
  }

  void context_lost(const std::string& error) noexcept override {
    state_.run([&] { state_.stop(error); });
  }

  void set_watching(bool watching) noexcept override {
    state_.run([&] {
      state_.races.drop_cases();
      state_.rounds.set_watching(watching);
      state_.order.forget_all();
      state_.faults.forget_all();
      state_.host_races.forget_all();
      state_.blocks.for_each([](Checked& block) {
        block.seen_throughout = false;
        block.put_uses_in_the_past();
      });
      forget_graphs();
    });
  }

 private:
  enum class Seen : std::uint8_t { Whole, InPart };

  void forget(const Track& track) {
    state_.races.drop_cases(track.now.track);
    state_.rounds.will_destroy(track);
    state_.faults.forget(track.now.track);
    state_.order.forget(track);
  }

  // The memory may be from before the first block, when no call was watched.
  void look_for_unchecked_memory(const Work& work) {
    Coverage& coverage = state_.coverage;
    for (const Address address : finder_.strays()) {
      const KnownMemory known = work.queue.device->memory().identify(address);
      const Location::Kind where = locate_in_any_heap(address).location.kind;
      // A variable of a module is on the device too, and is no allocation of the program's.
      const bool is_allocated =
          known.kind == KnownMemory::Kind::OnDevice && known.allocation.size() >= kGranule;
      coverage.met_managed_memory |= known.kind == KnownMemory::Kind::Managed;
      coverage.met_other_memory |= where == Location::Kind::PrivatePages ||
                                   (where == Location::Kind::Elsewhere && is_allocated);
    }
  }

  void forget_graphs() {
    finder_.forget_graphs();
    host_side_.forget_graphs();
    for (auto& [capture, seen] : open_captures_) seen = Seen::InPart;
  }

  // Hashing is slow, so it runs outside the lock.
  std::optional<Content> host_content_of(const Work& work) {
    std::optional<Content> content;
    if (work.kind == Kind::Upload) content = Content::of(work.from);
    if (work.kind == Kind::Download && work.waits) content = Content::of(work.to);
    if (!content || content->hash) return content;
    const bool may_repeat = state_.ask([&] { return state_.copies.has_seen_sample(*content); });
    if (may_repeat || work.kind == Kind::Download) content->hash_in_full();
    return content;
  }

  State& state_;
  ReferenceFinder finder_{state_.blocks, state_.options.precise};
  HostSide host_side_{state_, finder_};
  Turns turns_{state_};
  Throttle throttle_{state_};
  std::map<CaptureId, Seen> open_captures_;
  bool graphs_hide_order_ = false;
};

}  // namespace

std::unique_ptr<WorkObserver> make_observer(State& state) {
  return std::make_unique<Observer>(state);
}

}  // namespace gpuheap::check
