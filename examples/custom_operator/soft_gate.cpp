// The kernels of example::soft_gate(x, gate) = x * gate / (1 + |gate|).
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>
#include <torch_npu/torch_npu.h>

namespace {

void check(const at::Tensor& x, const at::Tensor& gate) {
  TORCH_CHECK(x.sizes() == gate.sizes(), "soft_gate needs one shape, but got ", x.sizes(), " and ",
              gate.sizes());
  TORCH_CHECK(x.dtype() == at::kFloat && gate.dtype() == at::kFloat, "soft_gate needs float32");
}

// The host driver runs a CPU kernel on the device's memory, in stream order and with no copy.
at::Tensor with_a_loop(const at::Tensor& given_x, const at::Tensor& given_gate) {
  check(given_x, given_gate);
  const at::Tensor x = given_x.contiguous(), gate = given_gate.contiguous();
  at::Tensor result = at::empty_like(x);
  const float *xs = x.const_data_ptr<float>(), *gates = gate.const_data_ptr<float>();
  float* results = result.mutable_data_ptr<float>();
  for (int64_t i = 0; i < x.numel(); ++i) results[i] = xs[i] * gates[i] / (1 + std::abs(gates[i]));
  return result;
}

// The host may not touch a card's memory. A kernel of your own would be launched here, on
// torch_npu::acl_stream(torch_npu::current_stream(x.get_device())).
at::Tensor with_operators(const at::Tensor& x, const at::Tensor& gate) {
  check(x, gate);
  return x.mul(gate).div(gate.abs().add(1)).contiguous();
}

}  // namespace

TORCH_LIBRARY(example, library) {
  library.def("soft_gate(Tensor x, Tensor gate) -> Tensor");
  library.impl("soft_gate", c10::DispatchKey::CPU, with_a_loop);
  if (torch_npu::driver_name() == "cann")
    library.impl("soft_gate", c10::DispatchKey::PrivateUse1, with_operators);
}
