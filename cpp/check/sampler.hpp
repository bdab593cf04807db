#pragma once

#include <cstring>
#include <ranges>

#include "check/progress.hpp"

namespace gpuheap::check {

// Takes footprints. That costs two launches, so it is done for the first launches from each place
// in the program, and later only where a race is suspected.
class Sampler {
 public:
  struct Subject {
    CheckedPtr block;
    FootprintPtr footprint;
    sweep::Sample* sample = nullptr;
  };
  using Subjects = std::vector<Subject>;

  Sampler(Progress& progress, Sweeps& sweeps) : progress_(progress), sweeps_(sweeps) {}

  void ask_for(CallSiteId site) {
    constexpr int kLaunches = 256;  // A line may run on many other blocks before the suspect one.
    asked_for_[site] = kLaunches;
  }

  // Counts the launch as one of those that were asked for.
  bool is_asked_for(CallSiteId site) {
    if (asked_for_.empty()) return false;
    const auto found = asked_for_.find(site);
    if (found == asked_for_.end()) return false;
    if (--found->second == 0) asked_for_.erase(found);
    return true;
  }

  FootprintPtr footprint_in(Subjects& subjects, const CheckedPtr& block, const Use& use) {
    auto found = std::ranges::find(subjects, block, &Subject::block);
    if (found == subjects.end()) {
      found = subjects.insert(found, {block, std::make_shared<Footprint>()});
      found->footprint->serial = ++last_serial_;
      found->footprint->block = block->layout.span;
    }
    add_once(found->footprint->pointers, use.pointer);
    if (use.slot) add_once(found->footprint->operands, Operand{use.site, *use.slot});
    return found->footprint;
  }

  // Whether it has been sampled, on whatever blocks, and left each of them as it was.
  [[nodiscard]] bool has_only_read(Operand operand) const {
    const auto found = has_written_.find(operand);
    return found != has_written_.end() && !found->second;
  }

  // A copy says which bytes it writes, so it gets only the tickets.
  void begin(Subjects& subjects, Track& track, bool is_copy) {
    const Ticket begun = progress_.mark_if_room(track);
    Batch batch;
    for (auto& [block, footprint, sample] : subjects) {
      footprint->begun = begun;
      const bool is_at_hand = block->stage == Stage::Live && &block->driver() == begun.device;
      if (!is_copy && is_at_hand) sample = sweeps_.take_sample(*begun.device);
      if (sample == nullptr) {
        footprint->stage = Footprint::Stage::Missing;
        continue;
      }
      place_windows(*sample, *block, *footprint);
      batch.sample(*sample, sample->before);
    }
    send(batch, track);
  }

  void end(Subjects& subjects, Track& track, bool queued) {
    Batch batch;
    for (const auto& [block, footprint, sample] : subjects) {
      if (sample != nullptr && queued && block->stage <= Stage::Freed) {
        batch.sample(*sample, sample->after);
      } else {
        footprint->stage = Footprint::Stage::Missing;
      }
    }
    send(batch, track);
    const bool has_begun = subjects.front().footprint->begun.device != nullptr;
    const Ticket ended = has_begun ? progress_.mark(track) : Ticket{};
    for (const auto& [block, footprint, sample] : subjects) {
      footprint->ended = ended;
      if (ended.device == nullptr) {
        footprint->stage = Footprint::Stage::Missing;
      } else if (sample != nullptr) {
        under_way_[ended.track].emplace_back(footprint, sample);
      }
    }
  }

  // Reads the samples that have arrived, and returns whether there were any.
  bool collect() {
    bool any = false;
    for (auto next = under_way_.begin(); next != under_way_.end();) {
      auto& queue = next->second;
      for (; !queue.empty(); queue.pop_front(), any = true) {
        auto& [footprint, sample] = queue.front();
        if (!progress_.has_reached(footprint->ended)) break;
        if (footprint->stage == Footprint::Stage::Pending) {
          compare(*sample, *footprint);
          for (const Operand& each : footprint->operands) {
            has_written_[each] |= !footprint->is_unchanged();
          }
        }
        sweeps_.give_back_sample(*footprint->ended.device, sample);
      }
      next = queue.empty() ? under_way_.erase(next) : std::next(next);
    }
    return any;
  }

  void forget(const Driver& driver) {
    std::erase_if(under_way_, [&](const auto& entry) {
      if (entry.second.front().first->ended.device != &driver) return false;
      for (const auto& each : entry.second) each.first->stage = Footprint::Stage::Missing;
      return true;
    });
  }

 private:
  static constexpr std::size_t kWindow = Footprint::Window::kBytes;

  void send(const Batch& batch, Track& track) {
    if (batch.empty()) return;
    track.ends_in_mark = false;
    track.is_foreign = true;  // As in `Progress::mark`.
    ignoring_errors([&] {
      progress_.send(batch, track);
      track.is_foreign = false;
    });
  }

  // Most windows lie where the block's size alone puts them, so that two footprints can be compared
  // byte by byte. The rest lie at the pointers that this and earlier work was given.
  static void place_windows(sweep::Sample& sample, const Checked& block, const Footprint& of) {
    constexpr std::size_t kSpread = 256;
    const Address first = round_down(of.block.begin, kWindow);
    const std::size_t all = (round_up(of.block.end, kWindow) - first) / kWindow;
    const std::size_t spread = std::min(all, kSpread);
    std::size_t count = 0;
    for (; count < spread; ++count) {
      // Evenly spaced windows would all fall into one column of a matrix.
      const std::size_t scatter = count == 0 ? 0 : mix(count, all) % (all / spread);
      const std::size_t index = count + 1 == spread ? all - 1 : (all * count / spread) + scatter;
      sample.windows[count] = first + (index * kWindow);
    }
    const auto add = [&](Address pointer) {
      const Address at = round_down(pointer, kWindow);
      if (count == sweep::Sample::kWindows || !of.block.contains(pointer)) return;
      if (!contains(std::span(sample.windows, count), at)) sample.windows[count++] = at;
    };
    std::ranges::for_each(of.pointers, add);
    for (const Use& use : std::views::reverse(block.uses)) add(use.pointer);
    std::ranges::fill(std::span(sample.windows).subspan(count), 0);
  }

  static void compare(const sweep::Sample& sample, Footprint& footprint) {
    footprint.stage = Footprint::Stage::Taken;
    footprint.time = {sample.began_at, sample.ended_at};
    if (std::memcmp(sample.before, sample.after, sizeof sample.before) == 0) return;
    std::vector<Footprint::Window> windows;
    for (std::size_t i = 0; i < sweep::Sample::kWindows && sample.windows[i] != 0; ++i) {
      Footprint::Window& window = windows.emplace_back(sample.windows[i]);
      const auto* before = reinterpret_cast<const char*>(&sample.before[i]);
      const auto* after = reinterpret_cast<const char*>(&sample.after[i]);
      for (std::size_t byte = 0; byte < kWindow; ++byte) {
        const bool changed = before[byte] != after[byte];
        if (changed && footprint.block.contains(window.at + byte)) window.changed |= 1U << byte;
      }
    }
    if (std::ranges::none_of(windows, &Footprint::Window::changed)) return;
    std::ranges::sort(windows, {}, &Footprint::Window::at);
    footprint.windows = std::move(windows);
  }

  Progress& progress_;
  Sweeps& sweeps_;
  std::unordered_map<CallSiteId, int> asked_for_;
  std::map<Operand, bool> has_written_;
  std::map<TrackId, std::deque<std::pair<FootprintPtr, sweep::Sample*>>> under_way_;
  std::uint64_t last_serial_ = 0;
};

}  // namespace gpuheap::check
