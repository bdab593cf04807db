#include "check/evidence.hpp"

#include <cxxabi.h>

#include <bit>
#include <cstdlib>
#include <cstring>

#include "base/json.hpp"
#include "base/process_label.hpp"
#include "base/run_folder.hpp"

namespace gpuheap::check {
namespace {

using json::member;

constexpr std::array kWorkNames{"kernel",   "function", "graph", "upload",
                                "download", "copy",     "fill",  "call"};

// Outermost first.
std::string frames_of(StackId stack) {
  std::deque<StackFrame> frames;
  for (; stack != kNoStack; stack = frames.front().parent) frames.push_front(stacks().frame(stack));
  return json::array(frames, [](const StackFrame& frame) {
    const std::string line = std::to_string(frame.line);
    return "[" + json::joined({json::text(*frame.file), line, json::text(*frame.function)}) + "]";
  });
}

std::string demangled(const std::string& symbol) {
  // It would also take a plain name such as "f" for a type.
  char* name = symbol.starts_with("_Z") ? abi::__cxa_demangle(symbol.c_str(), {}, {}, {}) : nullptr;
  const std::unique_ptr<char, decltype(&std::free)> owned(name, &std::free);
  return name != nullptr ? name : symbol;
}

std::string describe_block(const Checked& block) {
  const bool freed = block.stage != Checked::Stage::Live;
  return json::object({member("serial", block.serial), member("begin", block.layout.span.begin),
                       member("end", block.layout.span.end),
                       member("room_begin", block.layout.room.begin),
                       member("room_end", block.layout.room.end),
                       member("library", json::text(name_of(block.library))),
                       member("allocated", frames_of(block.allocated_at)),
                       member("freed", freed ? frames_of(block.freed_at) : "null")});
}

void append_to_file(const std::string& lines) {
  if (!run_folder::is_named()) return;
  if (run_folder::write("evidence-" + process_label(), lines, run_folder::Write::Append)) return;
  std::fprintf(stderr, "gpuheap: what the checker found cannot be saved: %s\n",
               std::strerror(errno));
}

}  // namespace

void Evidence::add(const Sighting& sighting) {
  const Checked* block = sighting.block;
  const std::uint64_t serial = block != nullptr ? block->serial : 0;
  const auto [entry, added] = tallies_.try_emplace(
      {sighting.what, block != nullptr ? block->allocated_at : kNoStack,
       block != nullptr ? block->freed_at : kNoStack, sighting.culprit,
       sighting.suspects.empty() ? kNoDeed : sighting.suspects.back(), sighting.sure});
  Tally& tally = entry->second;
  if (added)
    tally = {.example = describe(sighting), .first_block = serial, .bytes = sighting.bytes};
  if (serial == tally.first_block && block != nullptr) {
    tally.bytes = {std::min(tally.bytes.begin, sighting.bytes.begin),
                   std::max(tally.bytes.end, sighting.bytes.end)};
  }
  if (std::exchange(tally.last_block, serial) != serial || block == nullptr) ++tally.blocks;
  tally.total_bytes += sighting.bytes.size();
  tally.nanoseconds += sighting.nanoseconds;
  tally.saved = std::has_single_bit(++tally.sightings);
  if (tally.saved) append_to_file(line(tally));
}

void Evidence::save(const Coverage& coverage) {
  std::string lines = line(coverage);
  for (auto& [key, tally] : tallies_) {
    if (!std::exchange(tally.saved, true)) lines += line(tally);
  }
  append_to_file(lines);
}

std::string Evidence::lines(const Coverage& coverage) const {
  std::string lines = line(coverage);
  for (const auto& [key, tally] : tallies_) lines += line(tally);
  return lines;
}

std::string Evidence::describe(const Sighting& sighting) const {
  const auto name = [&](DeedId id) { return describe(id); };
  return json::joined(
      {member("driver", json::text(kind_ == DriverKind::Cuda ? "cuda" : "host")),
       member("number", tallies_.size()), member("what", json::text(sighting.what)),
       member("block", sighting.block != nullptr ? describe_block(*sighting.block) : "null"),
       member("culprit", name(sighting.culprit)), member("earlier", name(sighting.earlier)),
       member("suspects", json::array(sighting.suspects, name)), member("sure", sighting.sure),
       member("other_blocks", json::array(sighting.other_blocks, [](const CheckedPtr& other) {
                return describe_block(*other);
              }))});
}

std::string Evidence::describe(DeedId id) const {
  if (id == kNoDeed) return "null";
  const auto& [kind, symbol, stack] = deeds_[id];
  return json::object({member("kind", json::text(kWorkNames.at(static_cast<std::size_t>(kind)))),
                       member("symbol", symbol != nullptr ? json::text(*symbol) : "null"),
                       member("name", symbol != nullptr ? json::text(demangled(*symbol)) : "null"),
                       member("stack", frames_of(stack))});
}

std::string Evidence::line(const Tally& tally) {
  return json::object({tally.example, member("begin", tally.bytes.begin),
                       member("end", tally.bytes.end), member("sightings", tally.sightings),
                       member("blocks", tally.blocks), member("total_bytes", tally.total_bytes),
                       member("nanoseconds", tally.nanoseconds)}) +
         "\n";
}

std::string Evidence::line(const Coverage& coverage) const {
  return json::object({member("driver", json::text(kind_ == DriverKind::Cuda ? "cuda" : "host")),
                       member("blocks", coverage.blocks),
                       member("unchecked_blocks", coverage.unchecked_blocks),
                       member("unguarded_blocks", coverage.unguarded_blocks),
                       member("untrappable_blocks", coverage.untrappable_blocks),
                       member("watched_work", coverage.watched_work),
                       member("finished", coverage.finished),
                       member("left_work_behind", coverage.left_work_behind),
                       member("stopped_by", json::text(coverage.stopped_by))}) +
         "\n";
}

}  // namespace gpuheap::check
