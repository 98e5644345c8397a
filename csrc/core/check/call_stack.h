// The Python frames behind a call, for the sanitizer and `torch-npu check`.
#pragma once

#include <string>
#include <vector>

namespace npu {

struct StackFrame {
  std::string file;
  std::string function;
  int line;
  bool is_users;  // Not PyTorch's and not ours.

  auto operator<=>(const StackFrame&) const = default;
};

// From the outermost frame. Equal stacks are one object, which lasts as long as the process.
using CallStack = std::vector<StackFrame>;

// Supplied by the Python bindings. A program without Python has empty stacks.
void set_stack_reader(const CallStack* (*read)());

// In a backward pass it starts with the frames of the forward call that is being differentiated.
// It may take the GIL, so hold no lock.
const CallStack* current_call_stack();
// What that last gave on this thread.
const CallStack* latest_call_stack();

// As Python prints a traceback.
std::string format_stack(const CallStack& stack);

}  // namespace npu
