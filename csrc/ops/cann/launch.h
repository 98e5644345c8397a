// The one path by which an operator of the vendor is called.
#pragma once

#include <ATen/core/Tensor.h>

#include "driver/cann/abi/acl.h"

namespace npu::ops::aclnn {

using at::Tensor;
using cann::Handle;

// The kinds of parameter. An undefined tensor, an empty list and an empty optional are null.
using In = const Tensor&;
struct Out {
  Out(const Tensor& written) : tensor(written) {}
  const Tensor& tensor;
  bool is_sized_by_kernel = false;
};
// Its format is labelled by its rank: NCL, NCHW or NCDHW.
struct Image {
  Image(const Tensor& read) : tensor(read) {}
  const Tensor& tensor;
};
struct OutImage : Out {
  using Out::Out;
};
using List = at::TensorList;
struct OutList : List {
  using List::List;
  OutList(List written) : List(written) {}
};
using Number = const std::optional<at::Scalar>&;
using Numbers = c10::ArrayRef<at::Scalar>;
using Ints = at::IntArrayRef;
using OptionalInts = at::OptionalIntArrayRef;
using Bools = c10::ArrayRef<bool>;
using Dtype = at::ScalarType;

// An output whose size depends on data. It must be new, and as large as it can get. The call waits
// for the stream and then resizes it.
inline Out sized_by_kernel(const Tensor& largest) {
  Out output(largest);
  output.is_sized_by_kernel = true;
  return output;
}

// Some operators of the Ascend 950 differ from those of its predecessors.
bool is_950();

// Owns the vendor's objects for the arguments of one call.
class Launch {
 public:
  Launch();
  Launch(const Launch&) = delete;
  ~Launch();

  Handle pass(In tensor) { return describe(tensor, cann::kPlainFormat); }
  Handle pass(Out output);
  Handle pass(Image image);
  Handle pass(OutImage output);
  Handle pass(List tensors);
  Handle pass(OutList outputs);
  Handle pass(Number number);
  Handle pass(Numbers numbers);
  Handle pass(Ints values);
  Handle pass(OptionalInts values) { return values ? pass(*values) : nullptr; }
  Handle pass(Bools values);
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
  Handle describe(In tensor, int32_t format);
  Handle scalar(const void* value, Dtype type);
  // Of the objects from `first` on.
  using CreateList = cann::Function<cann::Library::kOperators, Handle(const Handle*, uint64_t)>;
  Handle list_from(size_t first, const CreateList& create, const Destroy& destroy);
  void resize_outputs(c10::Stream stream) const;

  c10::SmallVector<std::pair<Handle, const Destroy*>, 8> objects_;
  c10::SmallVector<std::pair<Handle, const Tensor*>, 2> sized_by_kernel_;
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
