#include "ops/host/generated.h"

#include <c10/util/SmallVector.h>
#include <torch/library.h>

namespace npu::ops {
namespace {

class GeneratedCall final : public c10::OperatorKernel {
 public:
  explicit GeneratedCall(GeneratedKernel kernel) : kernel_(kernel) {}

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const auto arguments = torch::jit::last(*stack, kArguments);
    c10::SmallVector<const void*, 16> inputs;
    c10::SmallVector<void*, 16> outputs;
    for (const c10::IValue& each : arguments[0].toListRef()) {
      inputs.push_back(each.toTensor().const_data_ptr());
    }
    for (const c10::IValue& each : arguments[1].toListRef()) {
      outputs.push_back(each.toTensor().mutable_data_ptr());
    }
    kernel_(inputs.data(), outputs.data(), arguments[2].toDimVector().data(),
            arguments[3].toDoubleVector().data());
    torch::jit::drop(*stack, kArguments);
  }

  // Lists, because an operator has at most 64 arguments.
  static constexpr char kSignature[] =
      "(Tensor[] inputs, Tensor(a!)[] outputs, int[] integers, float[] reals) -> ()";

 private:
  static constexpr size_t kArguments = 4;

  const GeneratedKernel kernel_;
};

}  // namespace

c10::OperatorHandle define_generated_kernel(const std::string& name, GeneratedKernel kernel) {
  // Only callers that hold the GIL come here.
  static auto& library = *new torch::Library(torch::Library::FRAGMENT, "npu_generated",
                                             std::nullopt, __FILE__, __LINE__);
  library.def((name + GeneratedCall::kSignature).c_str());
  library.impl(name.c_str(), c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
  library.impl(name.c_str(), c10::DispatchKey::CPU,
               torch::CppFunction::makeFromBoxedFunctor(std::make_unique<GeneratedCall>(kernel)));
  return c10::Dispatcher::singleton()
      .findOp(torch::jit::parseName("npu_generated::" + name))
      .value();
}

}  // namespace npu::ops
