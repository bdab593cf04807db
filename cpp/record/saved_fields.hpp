#pragma once

// What a process saves for the command that runs it. Every field ends in a zero byte, so no text
// needs escaping.

#include <concepts>

#include "record/stacks.hpp"

namespace gpuheap {

inline std::string field(std::string_view text) {
  return std::string(text.substr(0, text.find('\0')));
}
std::string field(std::integral auto number) { return std::to_string(number); }
std::string fields(const auto&... values) { return ((field(values) + '\0') + ...); }

// `read_stack` in gpuheap/_base/frames.py reads these.
inline std::string stack_fields(StackId stack) {
  std::string frames;
  while (stack != kNoStack) {
    const StackFrame frame = stacks().frame(stack);
    frames += fields("frame", *frame.file, frame.line, *frame.function);
    stack = frame.parent;
  }
  return frames + fields("end");
}

}  // namespace gpuheap
