#pragma once

#include "check/work_check.hpp"

namespace gpuheap::check {

// What work does on the host: the pinned memory that it uses, and the signals that it gives. A
// graph shows that only during its capture, so it is kept, and counts again at each replay.
class HostSide {
 public:
  // `finder` has looked at each piece of work before it comes here.
  HostSide(State& state, const ReferenceFinder& finder) : state_(state), finder_(finder) {}

  void will_run(const Work& work, const WorkUnderWay& now) {
    if (!state_.hears_of_all_work()) return;
    const bool has_strays = !finder_.strays().empty() || !finder_.possible_strays().empty();
    if (!has_strays && !is_transfer(work) && work.kind != Kind::Graph &&
        finder_.can_see_into(work)) {
      return;
    }
    Track& track = *state_.order.find(now.track);
    HostRaces& races = state_.host_races;
    const bool closely = now.is_among_first || state_.options.precise;
    if (!finder_.can_see_into(work)) races.anything_may_be_written(track.now);
    if (work.kind == Kind::Graph) return replay(work.graph, track, now.site, closely);
    for_each_copy(work,
                  [&](const HostCopy& copy) { races.will_copy(copy, now.site, track, closely); });
    if (work.words.empty()) return;
    for (const Address pointer : finder_.strays()) races.will_be_given(pointer, track.now);
    for (const Address word : finder_.possible_strays()) races.may_be_given(word, track.now);
  }

  void note_capture(const Work& work) {
    Graph& graph = graphs_[work.capture];
    graph.has_unknown_work |= !finder_.can_see_into(work);
    const Graph* child = graphs_.find(work.graph);
    if (work.kind == Kind::Graph && child != nullptr) graph.add(*child);
    for_each_copy(work, [&](const HostCopy& copy) { graph.copies.push_back(copy); });
    if (work.words.empty()) return;
    Driver& device = *work.queue.device;
    for (const Address pointer : finder_.strays()) keep_if_pinned(graph.pointers, device, pointer);
    for (const Address word : finder_.possible_strays()) {
      keep_if_pinned(graph.possible_pointers, device, word);
    }
  }

  void will_signal(Queue queue, const Signal& signal, StackId stack) {
    if (signal.capture != kNoCapture) return note_capture(*queue.device, signal);
    Track& track = state_.order.track(queue);
    track.is_foreign |= queue.device->streams().current_context() != Context::Primary;
    if (signal.kind == Signal::Kind::Function) state_.signals.delay_first_call(track, stack);
    tell(track, signal.kind);
    if (signal.flag.size() > 0) state_.host_races.will_store_flag(signal.flag, track.now);
    for (const Word& word : signal.words) state_.host_races.will_be_given(word.value, track.now);
  }

  void copy_graph(Address graph, Address from) { graphs_.copy(graph, from); }
  void forget_graphs() { graphs_.clear(); }

 private:
  using Kind = Work::Kind;

  struct Graph {
    std::vector<HostCopy> copies;
    std::vector<Span> flags;
    std::vector<Address> pointers;
    std::vector<Address> possible_pointers;
    std::optional<Signal::Kind> signal;  // The last in the order of that type.
    bool has_unknown_work = false;

    void add(const Graph& child) {
      const auto append = [](auto& to, const auto& from) {
        to.insert(to.end(), from.begin(), from.end());
      };
      append(copies, child.copies);
      append(flags, child.flags);
      append(pointers, child.pointers);
      append(possible_pointers, child.possible_pointers);
      signal = std::max(signal, child.signal);
      has_unknown_work |= child.has_unknown_work;
    }
  };

  static bool is_transfer(const Work& work) {
    return work.kind == Kind::Upload || work.kind == Kind::Download;
  }

  static void keep_if_pinned(std::vector<Address>& kept, Driver& device, Address address) {
    if (is_pinned(device, address)) add_once(kept, address);
  }

  // A fill, or a copy of an array or within the host, has not been told apart by its memory yet.
  void for_each_copy(const Work& work, const auto& take) const {
    for (const Rows* end : {&work.from, &work.to}) {
      if (end->size() == 0) continue;
      const bool writes = end == &work.to;
      if (!is_transfer(work)) {
        if (contains(finder_.strays(), end->address) && is_pinned(*work.queue.device, end->address))
          take(HostCopy{*end, writes, /*outlasts_call=*/true});
      } else if (writes == (work.kind == Kind::Download)) {
        take(HostCopy{*end, writes, work.pinned && !work.waits});
      }
    }
  }

  void note_capture(Driver& device, const Signal& signal) {
    Graph& graph = graphs_[signal.capture];
    graph.signal = std::max<std::optional<Signal::Kind>>(graph.signal, signal.kind);
    if (signal.flag.size() > 0) graph.flags.push_back(signal.flag);
    for (const Word& word : signal.words) keep_if_pinned(graph.pointers, device, word.value);
  }

  void tell(Track& track, Signal::Kind kind) {
    state_.signals.will_store(track);
    if (kind == Signal::Kind::Function) state_.signals.host_may_act_at(track.now);
  }

  // The order within a graph is not known. So a signal in it covers all of the graph, once that
  // has begun, and whatever it writes is taken to come before what it reads.
  void replay(Address handle, Track& track, CallSiteId site, bool closely) {
    const Graph* known = graphs_.find(handle);
    if (known == nullptr) return;
    const Graph& graph = *known;
    HostRaces& races = state_.host_races;
    if (graph.signal) tell(track, *graph.signal);
    if (graph.has_unknown_work) races.anything_may_be_written(track.now);
    for (const Span flag : graph.flags) races.will_store_flag(flag, track.now);
    for (const Address pointer : graph.pointers) races.will_be_given(pointer, track.now);
    for (const Address word : graph.possible_pointers) races.may_be_given(word, track.now);
    for (const bool writes : {true, false}) {
      for (const HostCopy& copy : graph.copies) {
        if (copy.writes != writes || !is_pinned(*track.queue.device, copy.rows.address)) continue;
        races.will_copy(copy, site, track, closely);
      }
    }
  }

  State& state_;
  const ReferenceFinder& finder_;
  ByGraph<Graph> graphs_;
};

}  // namespace gpuheap::check
