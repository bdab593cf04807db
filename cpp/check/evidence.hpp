#pragma once

// What the checker has seen, as rows of plain fields. gpuheap/_checking/evidence.py describes and
// reads them. Under `gpuheap check` they go to a file at once, so that they outlive the process.

#include <bit>
#include <cstdlib>
#include <cstring>

#include "base/process_label.hpp"
#include "base/run_folder.hpp"
#include "check/blocks.hpp"
#include "record/saved_fields.hpp"

namespace gpuheap::check {

struct Sighting {
  const char* what = "";
  const Checked* block = nullptr;
  Span bytes;  // The bytes that were touched.
  CallSiteId culprit = kNoCallSite;
  std::vector<CallSiteId> suspects;
  bool sure = true;
  CallSiteId earlier = kNoCallSite;  // The other work of a race, a replay's capture, or the like.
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
  bool met_managed_memory = false;
  bool met_other_memory = false;  // Of a device, and no block of a heap.
  bool met_opaque_work = false;   // Whose blocks are not known.
  bool fell_behind = false;       // So much was queued that some tests were left out.
  std::string stopped_by;
};

class Evidence {
 public:
  Evidence(DriverKind kind, const CallSites& call_sites)
      : driver_(static_cast<int>(kind)), call_sites_(call_sites) {}

  void add(const Sighting& sighting) {
    const Checked* block = sighting.block;
    const std::uint64_t serial = block != nullptr ? block->serial : 0;
    const auto [entry, added] = tallies_.try_emplace(
        {sighting.what, block != nullptr ? block->allocated_at : kNoStack,
         block != nullptr ? block->freed_at : kNoStack, sighting.culprit,
         sighting.suspects.empty() ? sighting.earlier : sighting.suspects.back(), sighting.sure});
    Tally& tally = entry->second;
    if (added) tally = {example_of(sighting), sighting.bytes, serial};
    if (serial == tally.first_block && block != nullptr) {
      tally.bytes = {std::min(tally.bytes.begin, sighting.bytes.begin),
                     std::max(tally.bytes.end, sighting.bytes.end)};
    }
    if (std::exchange(tally.last_block, serial) != serial || block == nullptr) ++tally.blocks;
    tally.total_bytes += sighting.bytes.size();
    tally.nanoseconds += sighting.nanoseconds;
    // Saving at powers of two keeps the file small when a loop repeats one error.
    tally.saved = std::has_single_bit(++tally.sightings);
    if (tally.saved) append_to_file(row(tally));
  }

  // Also saves each tally whose count in the file is old.
  void save(const Coverage& coverage) {
    std::string rows = row(coverage);
    for (auto& [key, tally] : tallies_) {
      if (!std::exchange(tally.saved, true)) rows += row(tally);
    }
    append_to_file(rows);
  }

  [[nodiscard]] std::string rows(const Coverage& coverage) const {
    std::string rows = row(coverage);
    for (const auto& [key, tally] : tallies_) rows += row(tally);
    return rows;
  }

 private:
  static std::string block_fields(const char* role, const Checked& block) {
    const Layout& layout = block.layout;
    return fields(role, block.serial, layout.span.begin, layout.span.end, layout.room.begin,
                  layout.room.end, name_of(block.library)) +
           stack_fields(block.allocated_at) + stack_fields(block.freed_at);
  }

  static void append_to_file(const std::string& rows) {
    using run_folder::Write;
    if (!run_folder::is_named() ||
        run_folder::write("evidence-" + process_label(), rows, Write::Append))
      return;
    std::fprintf(stderr, "gpuheap: what the checker found cannot be saved: %s\n",
                 std::strerror(errno));
  }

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

  [[nodiscard]] std::string example_of(const Sighting& sighting) const {
    std::string example = fields(driver_, tallies_.size(), sighting.what, sighting.sure);
    const auto add_site = [&](const char* role, CallSiteId id) {
      if (id == kNoCallSite) return;
      const auto& [kind, symbol, stack] = call_sites_[id];
      example += fields(role, static_cast<int>(kind), symbol != nullptr);
      example += fields(symbol != nullptr ? *symbol : "") + stack_fields(stack);
    };
    if (sighting.block != nullptr) example += block_fields("block", *sighting.block);
    for (const CheckedPtr& other : sighting.other_blocks) example += block_fields("other", *other);
    add_site("culprit", sighting.culprit);
    add_site("earlier", sighting.earlier);
    for (const CallSiteId suspect : sighting.suspects) add_site("suspect", suspect);
    return example + fields("end");
  }

  [[nodiscard]] std::string row(const Coverage& coverage) const {
    return fields("coverage", driver_, coverage.blocks, coverage.unchecked_blocks,
                  coverage.unguarded_blocks, coverage.untrappable_blocks, coverage.watched_work,
                  coverage.finished, coverage.left_work_behind, coverage.met_managed_memory,
                  coverage.met_other_memory, coverage.met_opaque_work, coverage.fell_behind,
                  coverage.stopped_by);
  }

  static std::string row(const Tally& tally) {
    return fields("tally") + tally.example +
           fields(tally.bytes.begin, tally.bytes.end, tally.sightings, tally.blocks,
                  tally.total_bytes, tally.nanoseconds);
  }

  int driver_;
  const CallSites& call_sites_;
  std::map<Key, Tally> tallies_;
};

}  // namespace gpuheap::check
