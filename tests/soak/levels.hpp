#pragma once

// What must not grow with the length of a run.

#include <malloc.h>

#include <fstream>

#include "../cpp/overhead.hpp"
#include "base/error.hpp"

namespace gpuheap::testing {

class Levels {
 public:
  // Takes one reading of each, and returns them as text.
  std::string read(Heap& heap) {
    const Overhead overhead = overhead_of(heap);
    const struct mallinfo2 from_malloc = mallinfo2();
    return add("malloc KiB", (from_malloc.uordblks + from_malloc.hblkhd) / KiB, 256) +
           add("process KiB", anonymous_kibibytes(), 8192) +
           add("addresses MiB", overhead.address_bytes / MiB, 2048) +
           add("mapped pages", overhead.mapped_pages, 256) + add("streams", overhead.streams, 32) +
           add("events", overhead.fences, 32);
  }

  // What grows steadily from nothing ends twice as high as it was half way.
  void require_level() const {
    for (const auto& [name, gauge] : gauges_) {
      const std::span readings(gauge.readings);
      const std::size_t early = std::ranges::max(readings.first(readings.size() / 2));
      const std::size_t late = std::ranges::min(readings.last(readings.size() / 4));
      if (late <= early + (early / 10) + gauge.noise) continue;
      throw Error("This does not level off: " + name + ". It was at most " + std::to_string(early) +
                  " in the first half, and at least " + std::to_string(late) +
                  " in the last quarter.");
    }
  }

 private:
  struct Gauge {
    std::size_t noise = 0;
    std::vector<std::size_t> readings;
  };

  // Not the whole resident size, which on the host driver includes the device's pages.
  static std::size_t anonymous_kibibytes() {
    std::ifstream status("/proc/self/status");
    std::size_t amount = 0;
    for (std::string word; status >> word;) {
      if (word == "RssAnon:" && status >> amount) return amount;
    }
    throw Error("/proc/self/status does not give RssAnon.");
  }

  std::string add(const std::string& name, std::size_t reading, std::size_t noise) {
    gauges_.try_emplace(name, Gauge{noise}).first->second.readings.push_back(reading);
    return ", " + name + " " + std::to_string(reading);
  }

  std::map<std::string, Gauge> gauges_;
};

}  // namespace gpuheap::testing
