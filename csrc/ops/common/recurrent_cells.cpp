// On this device type, nn.LSTM and nn.GRU call fused cells, which ATen has only for CUDA.
#include "ops/registration.h"

namespace npu::ops {
namespace {

using at::Tensor;
using Bias = std::optional<Tensor>;

Tensor biased(const Tensor& gates, const Bias& bias) {
  return bias && bias->defined() ? gates + *bias : gates;
}

// The last result of each cell is the workspace of a fused backward, which these do not need.
std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input_gates, const Tensor& hidden_gates,
                                             const Tensor& cell, const Bias& input_bias,
                                             const Bias& hidden_bias) {
  // Input, forget, cell and output gate.
  const auto gates =
      (biased(input_gates, input_bias) + biased(hidden_gates, hidden_bias)).chunk(4, 1);
  const Tensor next = gates.at(1).sigmoid() * cell + gates.at(0).sigmoid() * gates.at(2).tanh();
  return {gates.at(3).sigmoid() * next.tanh(), next, cell.new_empty({0})};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& input_gates, const Tensor& hidden_gates,
                                    const Tensor& hidden, const Bias& input_bias,
                                    const Bias& hidden_bias) {
  const auto from_input = biased(input_gates, input_bias).chunk(3, 1);
  const auto from_hidden = biased(hidden_gates, hidden_bias).chunk(3, 1);
  const Tensor reset = (from_input.at(0) + from_hidden.at(0)).sigmoid();
  const Tensor update = (from_input.at(1) + from_hidden.at(1)).sigmoid();
  const Tensor candidate = (from_input.at(2) + reset * from_hidden.at(2)).tanh();
  return {candidate + update * (hidden - candidate), hidden.new_empty({0})};
}

}  // namespace

void register_recurrent_cells() {
  // Above autograd too, so that it follows the steps instead of looking for a fused backward.
  for (auto key : {c10::DispatchKey::AutogradPrivateUse1, c10::DispatchKey::PrivateUse1}) {
    torch::Library& aten = open_library("aten", key);
    aten.impl("_thnn_fused_lstm_cell", TORCH_FN(lstm_cell));
    aten.impl("_thnn_fused_gru_cell", TORCH_FN(gru_cell));
  }
}

}  // namespace npu::ops
