#pragma once

#include <sched.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <thread>

#include "base/lazy.hpp"

namespace gpuheap {

// With no quota, version 2 of the control groups says "max" and version 1 says -1.
inline std::optional<double> quota_of(const std::filesystem::path& group) {
  double allowed = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> allowed >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> allowed;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return allowed > 0 && period > 0 ? std::optional(allowed / period) : std::nullopt;
}

// The smallest quota of the control groups that `membership` lists, and of those above them.
inline std::optional<double> quota_in_cores(const std::filesystem::path& membership,
                                            const std::filesystem::path& groups) {
  std::optional<double> least;
  std::ifstream lines(membership);
  for (std::string number, controllers, path; std::getline(lines, number, ':') &&
                                              std::getline(lines, controllers, ':') &&
                                              std::getline(lines, path);) {
    // Inside a container the path may be the host's, and only its root exists.
    for (auto group = std::filesystem::path(path).relative_path();; group = group.parent_path()) {
      if (const std::optional<double> quota = quota_of(groups / controllers / group)) {
        least = std::min(*quota, least.value_or(*quota));
      }
      if (group.empty()) break;
    }
  }
  return least;
}

// The cores that the calling thread may run on, or fewer if a container's quota pays for fewer.
inline unsigned usable_cores() {
  static constinit Lazy<std::optional<double>> known_quota;
  const std::optional<double> quota =
      known_quota.get([] { return quota_in_cores("/proc/self/cgroup", "/sys/fs/cgroup"); });
  cpu_set_t allowed;
  const unsigned cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                             ? CPU_COUNT(&allowed)
                             : std::thread::hardware_concurrency();
  return std::max(1U, static_cast<unsigned>(std::min<double>(cores, quota.value_or(cores))));
}

}  // namespace gpuheap
