#pragma once

#include "aclnn/view.h"
#include "core/device.h"

namespace fake {

struct Tensor : MustBeDestroyed {
  static constexpr auto kName = "tensor";
  View view;  // Its data is filled in for each use, as the memory may have gone since.
  void* base;
  u64 offset;
  u64 storage_bytes;
};

struct Scalar : MustBeDestroyed {
  static constexpr auto kName = "scalar";
  View view;
};

struct Array : MustBeDestroyed {
  static constexpr auto kName = "array";
  Type type;
  Integers values;
};

struct ObjectList : MustBeDestroyed {
  static constexpr auto kName = "list";
  bool of_tensors;
  std::vector<Handle> members;
};

struct Executor : MustBeDestroyed {
  static constexpr auto kName = "executor";
  std::string symbol;
  std::string arguments;  // For the log.
  std::function<void()> kernel;
  Uses uses;
  u64 workspace = 0;
  int device = 0;
  bool repeatable = false;
  bool is_deterministic = false;
};

// Refuses storage that is not device memory with the padding that kernels may touch.
Span storage_of(const Tensor& tensor, Uses& uses);
std::shared_ptr<Array> find_array(Handle handle, Type type);
std::shared_ptr<ObjectList> find_list(Handle handle, bool of_tensors);

}  // namespace fake
