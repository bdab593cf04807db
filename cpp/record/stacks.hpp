#pragma once

#include <bit>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "base/address_map.hpp"
#include "base/spin_lock.hpp"

namespace gpuheap {

using StackId = std::uint32_t;
inline constexpr StackId kNoStack = 0;

struct Call {
  std::string file;
  std::string function;
  int line = 0;
};

// A stack is its parent and one more call, so stacks that begin alike share their frames.
struct StackFrame {
  StackId parent;
  const std::string* file;
  const std::string* function;
  int line;

  auto operator<=>(const StackFrame&) const = default;
};

constexpr std::uint64_t mix(std::uint64_t fingerprint, std::uint64_t more) {
  return std::rotl((fingerprint ^ more) * 0x9E3779B97F4A7C15, 29);
}

// Every stack that was ever seen, for any number of threads. Nothing is removed: a program has as
// many stacks as its code has paths, however long it runs.
class Stacks {
 public:
  // A fingerprint stands for a whole stack, so that a known one costs a single lookup.
  StackId find(std::uint64_t fingerprint);
  // The calls go outermost first, and continue `parent`.
  StackId add(std::uint64_t fingerprint, StackId parent, const std::vector<Call>& calls);
  StackFrame frame(StackId stack);

 private:
  SpinLock lock_;
  // A job's own work leaves the caches cold, so a lookup costs what it touches: here, two lines.
  AddressMap<StackId> by_fingerprint_;
  std::deque<StackId> fingerprinted_;
  std::set<std::string> texts_;
  std::map<StackFrame, StackId> by_frame_;
  std::deque<StackFrame> frames_;
};

Stacks& stacks();  // A forked child starts with none.

// Gives the calling thread's stack. It runs with no lock of ours held, and maybe without the GIL.
// Under another library's lock, as in any `ForeignCall`, it does not take the GIL. A process that
// sets no source gets native stacks.
using StackSource = StackId (*)(bool under_foreign_lock);
void set_stack_source(StackSource source);
StackId current_stack(bool under_foreign_lock = false);

void restart_stacks_in_child();

}  // namespace gpuheap
