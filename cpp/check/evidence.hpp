#pragma once

// What the checker has seen, as rows of plain fields. gpuheap/_checking/evidence.py describes and
// reads them. Under `gpuheap check` they go to a file at once, so that they outlive the process.

#include "check/blocks.hpp"

namespace gpuheap::check {

struct Sighting {
  const char* what = "";
  const Checked* block = nullptr;
  Span bytes;  // The bytes that were touched.
  CallSiteId culprit = kNoCallSite;
  std::vector<CallSiteId> suspects;
  bool sure = true;
  CallSiteId earlier = kNoCallSite;  // The capture behind a replay, or a round trip's download.
  std::vector<CheckedPtr> other_blocks;
  std::int64_t nanoseconds = 0;
};

// How much of the program was checked.
struct Coverage {
  std::uint64_t blocks = 0;
  std::uint64_t unchecked_blocks = 0;
  std::uint64_t unguarded_blocks = 0;
  std::uint64_t untrappable_blocks = 0;
  std::uint64_t watched_work = 0;
  bool finished = false;
  bool left_work_behind = false;  // A stream was still busy at the last check.
  std::string stopped_by;
};

class Evidence {
 public:
  Evidence(DriverKind kind, const CallSites& call_sites)
      : driver_(static_cast<int>(kind)), call_sites_(call_sites) {}

  void add(const Sighting& sighting);
  void save(const Coverage& coverage);  // Also saves each tally whose count in the file is old.
  [[nodiscard]] std::string rows(const Coverage& coverage) const;

 private:
  // Sightings that differ only in their block, with the first one for an example.
  struct Tally {
    std::string example;
    Span bytes;
    std::uint64_t first_block = 0;
    std::uint64_t last_block = 0;
    std::uint64_t sightings = 0;
    std::uint64_t blocks = 0;
    std::uint64_t total_bytes = 0;
    std::int64_t nanoseconds = 0;
    bool saved = false;
  };
  using Key = std::tuple<std::string_view, StackId, StackId, CallSiteId, CallSiteId, bool>;

  [[nodiscard]] std::string example_of(const Sighting& sighting) const;
  [[nodiscard]] std::string row(const Coverage& coverage) const;
  static std::string row(const Tally& tally);

  int driver_;
  const CallSites& call_sites_;
  std::map<Key, Tally> tallies_;
};

}  // namespace gpuheap::check
