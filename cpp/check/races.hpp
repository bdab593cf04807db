#pragma once

#include "check/evidence.hpp"

namespace gpuheap::check {

// Blocks that are freed while another stream may still use them.
//
// PyTorch and CuPy reuse a block on its own stream only, so a program may free it first and wait
// later. Its case stays open until there is work on a newer block of that stream, which could be
// the same memory.
class Races {
 public:
  Races(Order& order, Evidence& evidence) : order_(order), evidence_(evidence) {}

  void judge_free(const CheckedPtr& block, std::uint64_t newest_serial);
  void judge_use(const Checked& block, const Track& user);
  void drop_cases(TrackId of_blocks_on) { open_.erase(of_blocks_on); }
  void drop_cases() { open_.clear(); }

 private:
  struct Case {
    CheckedPtr block;
    Use use;
    std::uint64_t newest_serial = 0;  // At the free.
  };

  void report(const Case& race);

  Order& order_;
  Evidence& evidence_;
  std::map<TrackId, std::vector<Case>> open_;  // By the block's own track.
};

}  // namespace gpuheap::check
