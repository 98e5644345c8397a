#include "ops/cann/call.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include "core/memory/allocator.h"
#include "core/runtime/device.h"
#include "core/runtime/errors.h"
#include "util/round_up.h"

namespace npu::ops::aclnn {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

const c10::IValue& Call::operator[](std::string_view name) const {
  static const c10::IValue none;
  for (size_t i = 0; i < values.size(); ++i) {
    if (schema.arguments()[i].name() == name) return values[i];
  }
  return none;
}

Tensor Call::tensor(std::string_view name) const {
  const c10::IValue& value = (*this)[name];
  return value.isNone() ? Tensor() : value.toTensor();
}

std::optional<at::Scalar> Call::number(std::string_view name) const {
  return (*this)[name].toOptional<at::Scalar>();
}

Tensor Call::first() const {
  Tensor found;
  for (size_t i = 0; i < values.size() && !found.defined(); ++i) {
    for_each_tensor(values[i], [&](const Tensor& each) {
      if (!found.defined()) found = each;
    });
  }
  return found;
}

Tensor Call::target(size_t index) const {
  // Batch norm's `out=` form writes its running statistics too.
  const bool has_out = schema.arguments().back().is_out();
  for (size_t i = 0; i < values.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    if ((has_out ? argument.is_out() : is_written(argument)) && index-- == 0)
      return values[i].toTensor();
  }
  return {};
}

// Nearly every launch needs one of these two, so they spare the dispatcher.
Tensor fresh(const Tensor& like, at::IntArrayRef sizes, std::optional<Dtype> type) {
  if (like.is_cpu())
    return at::empty(sizes, type.value_or(like.scalar_type()));  // Launch refuses it.
  const c10::DeviceGuard guard(like.device());
  return at::detail::empty_generic(sizes, &allocator(), kKeys, type.value_or(like.scalar_type()),
                                   {});
}

Tensor fresh_as(const Tensor& meta, const Tensor& local_peer) {
  if (local_peer.is_cpu()) return fresh(local_peer, meta.sizes(), meta.scalar_type());
  const c10::DeviceGuard guard(local_peer.device());
  return at::detail::empty_strided_generic(meta.sizes(), meta.strides(), &allocator(), kKeys,
                                           meta.scalar_type());
}

std::array<bool, 3> wanted_gradients(const Call& call) {
  const auto mask = call["output_mask"].toListRef();
  return {mask[0].toBool(), mask[1].toBool(), mask[2].toBool()};
}

Tensor stored_as(const at::Scalar& number, Dtype type, int64_t count) {
  return at::empty({count == 1 ? 1 : 2}, type).fill_(number)[0];
}

std::pair<int64_t, int64_t> whole_range(Dtype type) {
  const auto up_to = [](int bits) { return std::pair(-(int64_t{1} << bits), int64_t{1} << bits); };
  switch (type) {
    case at::kBool:
      return {0, 1};
    case at::kByte:
      return {0, UINT8_MAX};
    case at::kChar:
      return {INT8_MIN, INT8_MAX};
    case at::kShort:
      return {INT16_MIN, INT16_MAX};
    case at::kInt:
      return {INT32_MIN, INT32_MAX};
    case at::kBFloat16:
      return up_to(8);
    case at::kHalf:
      return up_to(11);
    case at::kFloat:
      return up_to(24);
    case at::kDouble:
      return up_to(53);
    default:
      return {INT64_MIN, INT64_MAX};
  }
}

bool holds(Dtype type, const at::Scalar& number) {
  if (!has(kIntegers, type) || type == at::kLong || !number.isIntegral(/*includeBool=*/false))
    return true;
  const auto [lowest, highest] = whole_range(type);
  return lowest <= number.toLong() && number.toLong() <= highest;
}

bool is_rounded_by(Dtype type, const at::Scalar& number) {
  if (!has(kHalves, type)) return false;
  const double given = number.toDouble();
  return given != (type == at::kHalf ? float(c10::Half(given)) : float(c10::BFloat16(given)));
}

Tensor resident(DeviceIndex index, const Tensor& values) {
  const c10::InferenceMode outlives_inference(false);
  driver::Device& device = open_device(index);
  const size_t bytes = round_up(values.nbytes(), 32) + device.memory_rules().padding;
  void* memory = device.allocate(bytes);
  if (memory == nullptr) {
    raise(ops_error(Code::kMemory, "NPU out of memory. An operator needs ", bytes,
                    " bytes outside the cache. Call torch.npu.empty_cache()."));
  }
  try {
    device.copy(memory, values.const_data_ptr(), values.nbytes(), driver::CopyKind::kHostToDevice);
  } catch (const Error&) {
    device.free(memory);
    throw;
  }
  const c10::Device place(kNpu, index);
  return at::from_blob(memory, values.sizes(), [](void*) {}, values.options().device(place), place);
}

Tensor without_repeats(Tensor tensor) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) == 0 && tensor.size(dim) > 1) tensor = tensor.narrow(dim, 0, 1);
  }
  return tensor;
}

at::DimVector statistics_sizes(const Tensor& input, size_t normalised) {
  at::DimVector sizes(input.sizes());
  std::fill(sizes.end() - normalised, sizes.end(), 1);
  return sizes;
}

void check_cast(Dtype result, const Tensor& target) {
  if (c10::canCast(result, target.scalar_type())) return;
  raise(ops_error(Code::kType, "result type ", result, " can't be cast to the desired output type ",
                  target.scalar_type(), "."));
}

}  // namespace npu::ops::aclnn
