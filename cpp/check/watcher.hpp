#pragma once

#include "check/state.hpp"

namespace gpuheap::check {

// Follows the program's work: which blocks it names, and in what order.
class Watcher final : public WorkObserver {
 public:
  explicit Watcher(State& state) : state_(state) {}

  void before(const Work& work) noexcept override;
  void after(const Work& work, bool queued) noexcept override;
  void recorded(Address event, Queue queue) noexcept override;
  void waits_for(Address event, Queue queue) noexcept override;
  void saw_done(Address event) noexcept override;
  void will_destroy(Queue queue) noexcept override;
  void will_queue_host_function() noexcept override { state_.streams_call_host = true; }
  void count_captures(int more) noexcept override;
  void graph_made(Address graph, Address from) noexcept override;
  void driver_will_free(Address address) noexcept override;
  void context_lost(const std::string& error) noexcept override;
  void set_watching(bool watching) noexcept override;

 private:
  struct Naming {
    CheckedPtr block;
    DeedId deed = kNoDeed;
    bool sure = true;
    const Word* word = nullptr;  // For a kernel's argument.
    const Rows* rows = nullptr;  // For an end of a copy or a fill.
  };
  using Namings = std::vector<Naming>;
  struct UnderWay;

  static UnderWay& under_way();
  const Namings& blocks_named_by(const Work& work, DeedId deed);
  bool is_worth_a_test(const Work& work, DeedId deed, const Word& word, const Checked& freed);
  void note_capture(CaptureId capture, const Namings& namings);
  void prepare(const Work& work, const Namings& namings);
  void note_use(const Naming& naming, Moment moment);
  void inspect_copy(const Work& work, const Naming& naming, Batch& first);
  void inspect_stale(const Work& work, const Naming& naming, Track& track, Batch& first);
  void conclude(const Work& work, bool queued, Track& track);

  State& state_;
  std::map<Address, Namings> graphs_;
  Namings namings_;  // Of the work at hand. It keeps its memory, or each launch would allocate.
  std::unordered_map<std::uint64_t, int> tests_of_slot_;  // By deed and slot.
};

}  // namespace gpuheap::check
