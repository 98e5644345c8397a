#pragma once

#include <string>

namespace npu::hccl {

// The innermost frame of the user's code. The texts last as long as the process.
struct CallSite {
  // "train.py:12 in step", or nothing if no Python code made the call.
  std::string text() const {
    return file == nullptr ? "" : *file + ":" + std::to_string(line) + " in " + *function;
  }

  const std::string* file = nullptr;
  const std::string* function = nullptr;
  int line = 0;
  const std::string* label = nullptr;  // What the caller says it is for: "layers.7 in backward".
  bool is_checkpoint = false;  // Whether the call came through the code that saves or loads one.
};

}  // namespace npu::hccl
