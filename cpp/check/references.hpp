#pragma once

#include "check/by_graph.hpp"
#include "check/kernel_habits.hpp"

namespace gpuheap::check {

// A block that a piece of work has an address in.
struct Reference {
  CheckedPtr block;
  CallSiteId site = kNoCallSite;
  bool sure = true;  // The address cannot be one that is left over in an unused slot.
  Reach reach = Reach::Anywhere;
  Address address = 0;
  std::size_t extent = 1;      // See `KernelHabits::extent`.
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
    strays_.clear();
    possible_strays_.clear();
    if (work.kind == Work::Kind::Graph) {
      const References* graph = graphs_.find(work.graph);
      return graph != nullptr ? *graph : found_;
    }
    if (!work.words.empty()) find_in_arguments(work, site);
    for (const Rows* end : {&work.from, &work.to}) {
      if (end->size() == 0) continue;
      if (CheckedPtr block = blocks_.around(end->address)) {
        found_.push_back(
            {.block = std::move(block), .site = site, .address = end->address, .rows = end});
      } else {
        strays_.push_back(end->address);
      }
    }
    return found_;
  }

  // The addresses of the latest work that are in no block, and are unlikely to be leftovers.
  [[nodiscard]] const std::vector<Address>& strays() const { return strays_; }
  // And those that may well be.
  [[nodiscard]] const std::vector<Address>& possible_strays() const { return possible_strays_; }

  [[nodiscard]] bool can_see_into(const Work& work) const {
    if (work.kind == Work::Kind::Graph) return graphs_.find(work.graph) != nullptr;
    return work.kind != Work::Kind::Unknown;
  }

  // A graph's arguments can be seen only during its capture, so its blocks are kept for replays.
  // An address in a block that is already freed is taken for a leftover.
  void note_capture(CaptureId capture, const References& references) {
    References& graph = graphs_[capture];
    for (const Reference& reference : references) {
      if (reference.block->stage != Stage::Live) continue;
      const auto known = std::ranges::find(graph, reference.block, &Reference::block);
      const Reference kept{reference.block, reference.site, reference.sure, Reach::Anywhere,
                           reference.address};
      if (known == graph.end()) {
        graph.push_back(kept);
      } else if (reference.sure && !known->sure) {
        *known = kept;
      }
    }
  }

  void copy_graph(Address graph, Address from) { graphs_.copy(graph, from); }
  void forget_graphs() { graphs_.clear(); }

 private:
  void find_in_arguments(const Work& work, CallSiteId site) {
    const bool is_kernel = work.kind == Work::Kind::Kernel;
    KernelHabits* habits = is_kernel ? &habits_of(work, site) : nullptr;
    const Word* output = nullptr;
    for (const Word& word : work.words) {
      const CheckedPtr* block = blocks_.last_around(word.value);
      const bool is_live = block != nullptr && (*block)->stage == Stage::Live;
      if (is_kernel && !is_live) habits->saw_junk(word);
      if (block == nullptr) {
        (word.may_be_stale && is_kernel ? possible_strays_ : strays_).push_back(word.value);
      } else if (is_live || is_worth_a_test(work, site, word, **block)) {
        found_.push_back({*block, site, !word.may_be_stale, Reach::Anywhere, word.value, 1, &word});
        if (is_live && !(*block)->named) output = &word;
        (*block)->prefetch_lists();
      }
    }
    if (!is_kernel) return;
    for (Reference& each : found_) {
      const Word& word = *each.word;
      if (each.block->stage == Stage::Live) {
        each.sure = habits->is_pointer(word, *each.block, output) &&
                    !may_be_half_a_pointer(word, *each.block);
      }
      if (!each.sure) continue;
      each.reach = habits->reach(word);
      each.extent = habits->extent(work);
    }
  }

  // A small integer, and the upper half of an old pointer in the padding after it.
  static bool may_be_half_a_pointer(const Word& word, const Checked& block) {
    constexpr std::uint32_t kBeyondEverydayIntegers = 1 << 24;
    return !word.is_whole_argument && word.value != block.layout.span.begin &&
           static_cast<std::uint32_t>(word.value) < kBeyondEverydayIntegers;
  }

  KernelHabits& habits_of(const Work& launch, CallSiteId site) {
    if (site >= habits_by_site_.size()) habits_by_site_.resize(site + 1);
    KernelHabits*& known = habits_by_site_[site];
    if (known == nullptr) known = &habits_.try_emplace(launch.name, *launch.name).first->second;
    return *known;
  }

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
  ByGraph<References> graphs_;
  // These three are members, so that a launch allocates nothing.
  References found_;
  std::vector<Address> strays_;
  std::vector<Address> possible_strays_;
  std::unordered_map<std::uint64_t, int> tests_of_slot_;  // By call site and slot.
  std::map<const std::string*, KernelHabits> habits_;
  std::vector<KernelHabits*> habits_by_site_;
};

}  // namespace gpuheap::check
