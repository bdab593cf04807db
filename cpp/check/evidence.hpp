#pragma once

// What the checker has seen, with no word of blame: gpuheap/_checking/evidence.py reads it. Under
// `gpuheap check` it goes to a file at once, so that it outlives the process.

#include "check/blocks.hpp"

namespace gpuheap::check {

struct Sighting {
  const char* what = "";
  const Checked* block = nullptr;
  Span bytes;  // Those that it concerns.
  DeedId culprit = kNoDeed;
  std::vector<DeedId> suspects;
  bool sure = true;
  DeedId earlier = kNoDeed;  // A second deed that belongs to the story.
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
  Evidence(DriverKind kind, const Deeds& deeds) : kind_(kind), deeds_(deeds) {}

  void add(const Sighting& sighting);
  void save(const Coverage& coverage);  // And every tally that the file has an old count of.
  // One JSON object a line.
  [[nodiscard]] std::string lines(const Coverage& coverage) const;

 private:
  // Sightings that differ only in their block, with the first one for an example.
  struct Tally {
    std::string example;
    std::uint64_t first_block = 0;
    std::uint64_t last_block = 0;
    Span bytes;
    std::uint64_t sightings = 0;
    std::uint64_t blocks = 0;
    std::uint64_t total_bytes = 0;
    std::int64_t nanoseconds = 0;
    bool saved = false;
  };
  using Key = std::tuple<std::string_view, StackId, StackId, DeedId, DeedId, bool>;

  [[nodiscard]] std::string describe(const Sighting& sighting) const;
  [[nodiscard]] std::string describe(DeedId id) const;
  [[nodiscard]] std::string line(const Coverage& coverage) const;
  static std::string line(const Tally& tally);

  DriverKind kind_;
  const Deeds& deeds_;
  std::map<Key, Tally> tallies_;
};

}  // namespace gpuheap::check
