// The one path by which an operator of the vendor is called.
#pragma once

#include <ATen/core/Tensor.h>

#include "driver/cann/abi/acl.h"

namespace npu::ops::aclnn {

using at::Tensor;
using cann::Handle;

// The kinds of parameter. An undefined tensor and an empty optional are passed as null.
using In = const Tensor&;
struct Out {
  Out(const Tensor& written) : tensor(written) {}
  const Tensor& tensor;
};
using Number = const std::optional<at::Scalar>&;
using Ints = at::IntArrayRef;
using Bools = c10::ArrayRef<bool>;
using List = at::TensorList;
using Dtype = at::ScalarType;
using Null = std::nullptr_t;

// Owns the vendor's objects for the arguments of one call.
class Launch {
 public:
  Launch();
  Launch(const Launch&) = delete;
  ~Launch();

  Handle pass(In tensor);
  Handle pass(Out output);
  Handle pass(Number number);
  Handle pass(Ints values);
  Handle pass(Bools values);
  Handle pass(List tensors);
  Handle pass(Null) { return nullptr; }
  int32_t pass(Dtype type);
  const char* pass(const char* text) { return text; }
  template <typename Plain>
    requires std::is_arithmetic_v<Plain>
  Plain pass(Plain value) {
    return value;
  }

  // Enqueues on the current stream of the tensors' device, unless all outputs are empty.
  using Planner = c10::function_ref<int(void* function, uint64_t* bytes, Handle* executor)>;
  void run(const cann::Symbol& plan, const cann::Symbol& execute, Planner planner) const;

 private:
  using Destroy = cann::Function<cann::Library::kOperators, int(Handle)>;

  Handle own(Handle object, const cann::Symbol& create, const Destroy& destroy);

  c10::SmallVector<std::pair<Handle, const Destroy*>, 8> objects_;
  c10::DeviceIndex device_ = -1;
  bool writes_ = false;
};

// A pair of symbols: the first checks the arguments and plans, the second enqueues the plan.
template <typename... Parameters>
class Operator {
 public:
  constexpr Operator(const char* plan, const char* execute)
      : plan_(cann::Library::kOperators, plan), execute_(cann::Library::kOperators, execute) {}

  // Whether the installed CANN has it.
  bool exists() const { return plan_.exists() && execute_.exists(); }
  // Throws as a call would if it does not.
  void require() const { plan_.address(), execute_.address(); }

  [[gnu::noinline]] void operator()(Parameters... arguments) const {
    Launch launch;
    run(launch, launch.pass(arguments)...);
  }

 private:
  template <typename... Passed>
  void run(const Launch& launch, Passed... passed) const {
    launch.run(plan_, execute_, [&](void* function, uint64_t* bytes, Handle* executor) {
      using Plan = int (*)(Passed..., uint64_t*, Handle*);
      return reinterpret_cast<Plan>(function)(passed..., bytes, executor);
    });
  }

  const cann::Symbol plan_;
  const cann::Symbol execute_;
};

}  // namespace npu::ops::aclnn
