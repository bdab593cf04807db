#pragma once

#include "check/blocks.hpp"

namespace gpuheap::check {

// A block that a piece of work has an address in.
struct Reference {
  CheckedPtr block;
  CallSiteId site = kNoCallSite;
  bool sure = true;            // The address cannot be one that is left over in an unused slot.
  const Word* word = nullptr;  // Set for a kernel's argument.
  const Rows* rows = nullptr;  // Set for the source or the target of a copy or a fill.
};
using References = std::vector<Reference>;

// Finds the blocks that a launch, a copy, a fill or a graph refers to.
class ReferenceFinder {
 public:
  ReferenceFinder(Blocks& blocks, bool precise) : blocks_(blocks), precise_(precise) {}

  // The result is valid until the next call.
  const References& find(const Work& work, CallSiteId site) {
    found_.clear();
    if (work.kind == Work::Kind::Graph) {
      const auto graph = graphs_.find(work.graph);
      return graph != graphs_.end() ? graph->second : found_;
    }
    for (const Word& word : work.words) {
      const CheckedPtr* block = blocks_.last_around(word.value);
      if (block == nullptr) continue;
      if ((*block)->stage == Stage::Live || is_worth_a_test(work, site, word, **block)) {
        found_.push_back({*block, site, !word.may_be_stale, &word});
      }
    }
    for (const Rows* end : {&work.from, &work.to}) {
      if (CheckedPtr block = end->size() > 0 ? blocks_.around(end->address) : nullptr) {
        found_.push_back({.block = std::move(block), .site = site, .rows = end});
      }
    }
    return found_;
  }

  // A graph's arguments can be seen only during its capture, so its blocks are kept for replays.
  // An address in a block that is already freed is taken for a leftover.
  void note_capture(CaptureId capture, const References& references) {
    References& graph = graphs_[capture];
    for (const Reference& reference : references) {
      if (reference.block->stage != Stage::Live) continue;
      const auto known = std::ranges::find(graph, reference.block, &Reference::block);
      const Reference kept{reference.block, reference.site, reference.sure};
      if (known == graph.end()) {
        graph.push_back(kept);
      } else if (reference.sure && !known->sure) {
        *known = kept;
      }
    }
  }

  void copy_graph(Address graph, Address from) {
    graphs_.erase(graph);
    const auto source = graphs_.find(from);
    if (source != graphs_.end()) graphs_.emplace(graph, source->second);
  }
  void forget_graphs() { graphs_.clear(); }

 private:
  // Padding and unused slots hold a stale pointer in every step of a loop, and each test costs a
  // trap or a sweep of the whole block. So a slot that may be unused is tested only a few times.
  bool is_worth_a_test(const Work& work, CallSiteId site, const Word& word, const Checked& freed) {
    constexpr int kTestsOfASlot = 3;
    const bool is_start = word.value == freed.layout.span.begin;
    if (!(is_start || freed.quarantined()) || work.capture != kNoCapture) return false;
    // In a small struct, a value beside its padding can look like a pointer into a block.
    const bool is_pointer = word.is_whole_argument || (is_start && !word.may_be_stale);
    if (is_pointer || work.kind != Work::Kind::Kernel || precise_) {
      return !Blocks::has_new_owner(freed, word.value);
    }
    int& tests = tests_of_slot_[std::uint64_t{site} << 16 | word.slot];
    if (tests == kTestsOfASlot || Blocks::has_new_owner(freed, word.value)) return false;
    ++tests;
    return true;
  }

  Blocks& blocks_;
  bool precise_;
  std::map<Address, References> graphs_;
  References found_;  // A member, so that a launch allocates nothing.
  std::unordered_map<std::uint64_t, int> tests_of_slot_;  // By call site and slot.
};

}  // namespace gpuheap::check
