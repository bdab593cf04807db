#include "check/per_thread.hpp"
#include "check/work_check.hpp"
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
    state_.run([&] {
      ++state_.coverage.watched_work;
      state_.copies.thread_went_on();
      now.site = state_.call_sites.id_of({work.kind, work.name, stack});
      const References& references = finder_.find(work, now.site);
      for (const Reference& reference : references) reference.block->named = true;
      state_.lost_blocks.note_work(work, references, state_.coverage.blocks);
      if (work.capture != kNoCapture) return finder_.note_capture(work.capture, references);
      WorkCheck(state_, work, now).before(references);
    });
    if (work.waits && work.capture == kNoCapture) recorded(this_threads_event(), work.queue);
    if (is_timed(work)) now.began_ns = now_ns();
  }

  void after(const Work& work, bool queued) noexcept override {
    WorkUnderWay& now = *under_way;
    const std::int64_t took = is_timed(work) ? now_ns() - now.began_ns : 0;
    const bool runs = queued && work.capture == kNoCapture;
    const std::optional<Content> content = runs ? host_content_of(work) : std::nullopt;
    state_.run([&] {
      WorkCheck(state_, work, now).after(queued);
      if (runs && work.kind == Kind::Upload) state_.lost_blocks.note_addresses_in(work.from);
      CopyAdvisor& copies = state_.copies;
      if (content && work.kind == Kind::Upload) copies.uploaded({now.site, *content, took});
      if (content && work.kind != Kind::Upload) copies.downloaded({now.site, *content, took});
      if (work.kind == Kind::Download && !work.waits) copies.will_download_to(work.to.address);
      if (queued && work.pageable) copies.was_not_asynchronous(now.site, work.to.size(), took);
    });
    now.clear();
    if (runs && work.waits) saw_done(this_threads_event());
  }

  void recorded(Address event, Queue queue) noexcept override {
    state_.run([&] {
      if (event == this_threads_event()) state_.copies.thread_waits();
      state_.order.record(event, queue);
    });
  }

  void waits_for(Address event, Queue queue) noexcept override {
    state_.run([&] { state_.order.wait(event, queue); });
  }

  void saw_done(Address event) noexcept override {
    state_.run([&] {
      state_.order.saw_done(event);
      state_.sweeps.read_logs();
      // On the host driver the program may now write to a freed block that this wait has left idle.
      if (state_.kind == DriverKind::Host) state_.quarantine.advance(Keep::WhatFits);
    });
  }

  void will_destroy(Queue queue) noexcept override {
    state_.run([&] {
      const Track* track = state_.order.find(queue);
      if (track == nullptr) return;
      state_.races.drop_cases(track->now.track);
      state_.rounds.will_destroy(*track);
      state_.faults.forget(track->now.track);
      state_.order.forget(*track);
    });
  }

  void will_queue_host_function() noexcept override { state_.streams_call_host = true; }

  void will_tell_host(Queue queue) noexcept override {
    state_.run([&] { state_.order.will_tell_host(queue); });
  }

  void count_captures(int more) noexcept override {
    state_.run([&] { state_.rounds.count_captures(more); });
  }

  void graph_made(Address graph, Address from) noexcept override {
    state_.run([&] { graph == 0 ? finder_.forget_graphs() : finder_.copy_graph(graph, from); });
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
      state_.blocks.for_each([](Checked& block) { block.seen_throughout = false; });
      finder_.forget_graphs();
    });
  }

 private:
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
};

}  // namespace

std::unique_ptr<WorkObserver> make_observer(State& state) {
  return std::make_unique<Observer>(state);
}

}  // namespace gpuheap::check
