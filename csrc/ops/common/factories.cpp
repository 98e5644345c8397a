// Operators that allocate or replace a tensor's memory.
#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/native/ResizeCommon.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include "core/memory/allocator.h"
#include "core/memory/storage.h"
#include "core/runtime/errors.h"
#include "ops/registration.h"

namespace npu::ops {
namespace {

using at::IntArrayRef;
using at::Tensor;
using std::optional;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

c10::Device checked_target(optional<at::Layout> layout, optional<at::Device> device,
                           optional<bool> pin_memory) {
  if (layout.value_or(at::kStrided) != at::kStrided) {
    raise(ops_error(Code::kNotSupported, "NPU tensors are dense; got layout ", *layout, "."));
  }
  if (pin_memory.value_or(false)) {
    raise(ops_error(Code::kParam, "Only CPU tensors can be pinned. Leave out pin_memory."));
  }
  return {kNpu, checked_index(device ? device->index() : -1)};
}

bool fills_new_memory() {
  const at::Context& context = at::globalContext();
  return context.deterministicAlgorithms() && context.deterministicFillUninitializedMemory();
}

Tensor filled_if_deterministic(Tensor tensor) {
  if (fills_new_memory()) at::native::fill_empty_deterministic_(tensor);
  return tensor;
}

Tensor empty(IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout> layout,
             optional<at::Device> device, optional<bool> pin_memory,
             optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(checked_target(layout, device, pin_memory));
  return filled_if_deterministic(
      at::detail::empty_generic(size, &allocator(), kKeys, c10::dtype_or_default(dtype), format));
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<at::ScalarType> dtype,
                     optional<at::Layout> layout, optional<at::Device> device,
                     optional<bool> pin_memory) {
  const c10::DeviceGuard guard(checked_target(layout, device, pin_memory));
  return filled_if_deterministic(at::detail::empty_strided_generic(
      size, stride, &allocator(), kKeys, c10::dtype_or_default(dtype)));
}

Tensor zero_tensor(IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout> layout,
                   optional<at::Device> device, optional<bool> pin_memory) {
  at::native::ZeroTensorAllocator no_memory(checked_target(layout, device, pin_memory));
  const auto keys = kKeys | c10::DispatchKeySet(c10::DispatchKey::ZeroTensor);
  return at::detail::empty_generic(size, &no_memory, keys, c10::dtype_or_default(dtype), {});
}

// Grows the storage first, so that running out of memory leaves the tensor as it was.
void reshape_in_storage(const Tensor& self, IntArrayRef size, optional<IntArrayRef> stride,
                        int64_t offset) {
  at::detail::check_size_nonnegative(size);
  const size_t item = self.element_size();
  const size_t needed = stride ? at::detail::computeStorageNbytes(size, *stride, item, offset)
                               : at::detail::computeStorageNbytesContiguous(size, item, offset);
  if (c10::multiply_integers(size) > 0 && needed > self.storage().nbytes()) {
    resize_storage(*self.storage().unsafeGetStorageImpl(), needed);
  }
  c10::TensorImpl& impl = *self.unsafeGetTensorImpl();
  impl.set_storage_offset(offset);
  stride ? impl.set_sizes_and_strides(size, *stride) : impl.set_sizes_contiguous(size);
}

const Tensor& resize(const Tensor& self, IntArrayRef size, optional<at::MemoryFormat> format) {
  if (format == at::MemoryFormat::Preserve) {
    raise(ops_error(Code::kParam, "resize_ cannot take the memory format ", *format, "."));
  }
  const auto old_bytes = static_cast<int64_t>(self.storage().nbytes());
  if (self.sizes() != size) reshape_in_storage(self, size, std::nullopt, self.storage_offset());
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  if (fills_new_memory()) at::native::fill_resize_deterministic_(self, old_bytes);
  return self;
}

Tensor& set_storage(Tensor& self, at::Storage source, int64_t offset, IntArrayRef size,
                    IntArrayRef stride) {
  at::native::checkSetStorage(self, std::move(source), offset, size, stride);
  reshape_in_storage(self, size, stride.empty() ? std::nullopt : optional(stride), offset);
  return self;
}

Tensor& set_empty(Tensor& self) {
  return set_storage(self, at::empty({0}, self.options()).storage(), 0, {0}, {});
}

void record_stream(Tensor& self, at::Stream stream) {
  allocator().recordStream(self.storage().data_ptr(), stream);
}

// ATen lets `tensor.data = other` cross between the CPU and its built-in devices only. FSDP and
// Module.to move parameters that way.
bool can_swap_data(const Tensor& self, const Tensor& other) {
  const auto is_dense = [](const Tensor& tensor) {
    return tensor.key_set().has(c10::DispatchKey::Dense) && !tensor.is_nested() &&
           (tensor.is_cpu() || tensor.is_privateuseone());
  };
  return (is_dense(self) && is_dense(other)) ||
         at::native::_has_compatible_shallow_copy_type(self, other);
}

}  // namespace

void register_factories() {
  torch::Library& aten = open_library("aten");
  aten.impl("empty.memory_format", TORCH_FN(empty));
  aten.impl("empty_strided", TORCH_FN(empty_strided));
  aten.impl("_efficientzerotensor", TORCH_FN(zero_tensor));
  aten.impl("resize_", TORCH_FN(resize));
  aten.impl("set_", TORCH_FN(set_empty));
  aten.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  aten.impl("set_.source_Storage",
            static_cast<Tensor& (*)(Tensor&, at::Storage)>(at::native::set_));
  aten.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  aten.impl("_has_compatible_shallow_copy_type", TORCH_FN(can_swap_data));
  aten.impl("record_stream", TORCH_FN(record_stream));
}

}  // namespace npu::ops
