#include "runtime/settings.hpp"

#include <charconv>
#include <cmath>
#include <cstdlib>

#include "base/error.hpp"
#include "base/text.hpp"

namespace gpuheap {
namespace {

std::string variable(const char* name) {
  const char* text = std::getenv(name);
  return normalised(text != nullptr ? text : "");
}

// Zero for an unknown unit.
double bytes_in(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const std::size_t prefix = std::string_view("kmgtp").find(unit.front());
  const std::string_view suffix = unit.substr(1);
  const bool binary = suffix.empty() || suffix == "i" || suffix == "ib";
  if (prefix == std::string_view::npos || (!binary && suffix != "b")) return 0;
  return std::pow(binary ? 1024 : 1000, prefix + 1);
}

void read_limit(HeapOptions& options) {
  const std::string text = variable("GPUHEAP_LIMIT");
  if (text.empty()) return;
  double number = 0;
  const char* end = text.data() + text.size();
  const std::string unit =
      normalised(std::from_chars(text.data(), end, number, std::chars_format::fixed).ptr);
  const double bytes = number * bytes_in(unit);
  if (unit == "%" && number > 0 && number <= 100) {
    options.limit_share = number / 100;
  } else if (bytes >= 1 && bytes <= static_cast<double>(kUnlimited)) {
    options.limit = static_cast<std::size_t>(bytes);
  } else {
    throw InvalidArgument("GPUHEAP_LIMIT: Cannot read '" + text +
                          "' as a limit. Write it like 4096, '512 MB', '1.5GiB' or '80%'.");
  }
}

bool read_stitch() {
  const std::string text = variable("GPUHEAP_STITCH");
  if (text.empty() || text == "1" || text == "true" || text == "yes" || text == "on") return true;
  if (text == "0" || text == "false" || text == "no" || text == "off") return false;
  throw InvalidArgument("GPUHEAP_STITCH: Use 1 or 0, not '" + text + "'.");
}

}  // namespace

HeapOptions options_from_environment() {
  HeapOptions options{.stitch = read_stitch()};
  read_limit(options);
  return options;
}

}  // namespace gpuheap
