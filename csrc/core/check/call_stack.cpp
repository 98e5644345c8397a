#include "core/check/call_stack.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>

#include <map>
#include <mutex>

#include "util/printable.h"
#include "util/text.h"

namespace npu {
namespace {

const CallStack kNoFrames;
const CallStack* (*read_stack)() = nullptr;
thread_local const CallStack* latest_stack = &kNoFrames;

// Autograd numbers the nodes that a thread makes, just before it runs their forward kernels.
class ForwardStacks {
 public:
  void add(uint64_t thread, uint64_t node, const CallStack* stack) {
    const std::lock_guard lock(mutex_);
    Entry& entry = entry_for(thread, node);
    // Kernels that make no node of their own come later.
    if (entry.thread != thread || entry.node != node) entry = {thread, node, stack};
  }

  const CallStack* of_backward(const torch::autograd::Node& node, const CallStack* own) {
    const std::string name = node.name();
    const std::lock_guard lock(mutex_);
    const Entry& entry = entry_for(node.thread_id(), node.sequence_nr());
    const bool is_known = entry.thread == node.thread_id() && entry.node == node.sequence_nr();
    const CallStack* forward = is_known ? entry.stack : &kNoFrames;
    CallStack& joined = joined_[{forward, name, own}];
    if (joined.empty()) {
      joined = *forward;
      joined.push_back({"<backward>", name, 0, false});
      joined.insert(joined.end(), own->begin(), own->end());
    }
    return &joined;
  }

 private:
  struct Entry {
    uint64_t thread = 0, node = 0;  // Threads count from 1.
    const CallStack* stack = &kNoFrames;
  };

  // The latest so many nodes, which is more than a step of a large model has.
  Entry& entry_for(uint64_t thread, uint64_t node) {
    return entries_[(node + thread * 100'003) % entries_.size()];
  }

  std::mutex mutex_;
  std::vector<Entry> entries_ = std::vector<Entry>(1 << 18);
  std::map<std::tuple<const CallStack*, std::string, const CallStack*>, CallStack> joined_;
};

}  // namespace

void set_stack_reader(const CallStack* (*read)()) {
  read_stack = read;
}

const CallStack* current_call_stack() {
  static auto& forward_stacks = *new ForwardStacks;
  const CallStack* own = read_stack ? read_stack() : nullptr;
  if (own == nullptr) own = &kNoFrames;
  if (const uint64_t nodes = at::sequence_number::peek(); nodes > 0) {
    forward_stacks.add(at::RecordFunction::currentThreadId(), nodes - 1, own);
  }
  const auto node = torch::autograd::get_current_node();
  return latest_stack = node ? forward_stacks.of_backward(*node, own) : own;
}

const CallStack* latest_call_stack() {
  return latest_stack;
}

std::string format_stack(const CallStack& stack) {
  std::string text;
  for (const auto& [file, function, line, _] : stack) {
    text += printable(line == 0 ? concat("  In the backward pass, in ", function)
                                : concat("  File \"", file, "\", line ", line, ", in ", function));
    text += '\n';
  }
  return text.empty() ? "  No Python frames.\n" : text;
}

}  // namespace npu
