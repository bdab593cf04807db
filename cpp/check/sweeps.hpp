#pragma once

#include "check/evidence.hpp"
#include "check/spares.hpp"
#include "check/sweeper.hpp"

namespace gpuheap::check {

// Ranges to be swept together, in any order, except that the probes come first. A test reports
// poison that has changed, and a probe reports a range that still holds nothing but poison.
class Batch {
 public:
  void poison(Span span) { add(others_, span, sweep::Action::Poison, 0); }
  void test(Span span, CallSiteId culprit) {
    add(others_, span, sweep::Action::Test, culprit << 1);
  }
  void test_zones(const Checked& block, CallSiteId culprit = kNoCallSite) {
    test(block.zone_before(), culprit);
    test(block.zone_after(), culprit);
  }
  void test_body(const Checked& block, CallSiteId culprit = kNoCallSite) {
    for (const Span part : block.parts_for_poison()) test(part, culprit);
  }
  void probe_for_use(const Checked& block);
  void probe_download(const Checked& block, const Rows& source, CallSiteId download);

  [[nodiscard]] bool empty() const { return probes_.empty() && others_.empty(); }

 private:
  friend class Sweeps;
  using Ranges = std::vector<sweep::Range>;

  static void add(Ranges& ranges, Span span, sweep::Action action, std::uint32_t tag) {
    if (span.size() > 0) ranges.push_back({span.begin, span.end, 0, tag, action});
  }

  Ranges probes_;
  Ranges others_;
};

using Batches = std::map<Driver*, Batch>;
using Fences = std::vector<std::unique_ptr<Fence>>;

// Sends batches to the devices, and turns what they log into evidence.
class Sweeps {
 public:
  Sweeps(Blocks& blocks, Spares& spares, Evidence& evidence)
      : blocks_(blocks), spares_(spares), evidence_(evidence) {}

  void add_device(Driver& driver, std::unique_ptr<Sweeper> sweeper);
  [[nodiscard]] bool knows(Driver& driver) const { return devices_.contains(&driver); }

  void send(const Batch& batch, Queue queue);
  Fences send_aside(const Batches& batches);
  // Must run before any block goes back to the heap, since the log knows only addresses.
  void read_logs();

  // A word for each track, which its stream can store to.
  void store(const Track& track, std::uint32_t value);
  [[nodiscard]] std::uint32_t stored_by(const Track& track) const;

 private:
  struct Pinned {
    sweep::Log log;
    std::array<std::uint32_t, 32768> words;
  };
  struct Device {
    std::unique_ptr<Sweeper> sweeper;
    Pinned* pinned;
    std::uint64_t entries_read = 0;
  };

  template <class Queuing>
  void send(const Batch& batch, const Device& device, Queuing queue);
  [[nodiscard]] std::uint32_t& word_of(const Track& track) const;
  void interpret(const sweep::Entry& entry);

  Blocks& blocks_;
  Spares& spares_;
  Evidence& evidence_;
  std::map<Driver*, Device> devices_;
};

}  // namespace gpuheap::check
