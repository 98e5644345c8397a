#include "ops/cann/fallback.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "core/check/findings.h"
#include "core/generator.h"
#include "core/graph/capture.h"
#include "core/memory/storage.h"
#include "core/runtime/errors.h"
#include "ops/cann/table.h"
#include "ops/common/copy_elements.h"
#include "ops/registration.h"
#include "util/settings.h"

namespace npu::ops::aclnn {
namespace {

constexpr int kMostTensorsNamed = 4;

std::mutex counts_mutex;
auto& counts = *new std::map<std::string, int64_t>;

// "aten::mm", with its tensors if there is a kernel for others.
std::string describe(const Call& call) {
  const c10::OperatorName& name = call.schema.operator_name();
  if (name.name != "aten::copy_" && !natives().contains(name)) return name.name;
  std::string tensors;
  int count = 0;
  call.all_inputs([&](const Tensor& each) {
    tensors +=
        concat(count == 0 ? "" : ", ", c10::getDtypeNames(each.scalar_type()).first, each.sizes());
    return ++count < kMostTensorsNamed;
  });
  return concat(name.name, " with these arguments", count == 0 ? "" : concat(" (", tensors, ")"));
}

// The bytes from a tensor's first element to its last. Moving them needs no kernel.
Tensor span_of(const Tensor& tensor) {
  check_has_memory(*tensor.unsafeGetTensorImpl());
  const int64_t item = tensor.element_size();
  const auto bytes = static_cast<int64_t>(
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), item));
  return at::empty({0}, at::device(tensor.device()).dtype(at::kByte))
      .set_(tensor.storage(), bytes == 0 ? 0 : tensor.storage_offset() * item, {bytes}, {1});
}

// With the same strides, so that the CPU's kernel sees overlap and picks layouts as it would.
Tensor download(const Tensor& tensor) {
  const Tensor copy =
      at::empty_strided(tensor.sizes(), tensor.strides(), at::dtype(tensor.dtype()));
  span_of(copy).copy_(span_of(tensor));
  copy._set_conj(tensor.is_conj());
  copy._set_neg(tensor.is_neg());
  return copy;
}

struct CpuCopy {
  Tensor on_device;
  Tensor on_cpu;
  bool is_written;
};

void write_back(const CpuCopy& copy) {
  const auto& [on_device, on_cpu, _] = copy;
  if (on_device.sizes() != on_cpu.sizes()) {
    on_device.resize_(on_cpu.sizes());
    if (on_cpu.is_non_overlapping_and_dense()) {
      on_device.as_strided_(on_cpu.sizes(), on_cpu.strides());
    }
  }
  copy_elements(on_device, on_cpu);
}

// Then there is nothing to wait for and nothing to copy to the host.
bool has_only_empty_inputs(const Call& call) {
  bool has_input = false;
  const auto is_empty = [&](In each) { return has_input = true, each.numel() == 0; };
  return call.all_inputs(is_empty) && has_input;
}

}  // namespace

void note_fallback(const Call& call, bool is_dry_run) {
  if (has_only_empty_inputs(call)) return;
  const Tensor first = call.first();
  const bool has_device = first.defined() && first.is_privateuseone();
  if (const auto capture = current_capture(has_device ? first.device().index() : -1)) {
    capture->refuse(concat("Falling back to the CPU for ", describe(call)),
                    "It has no kernel on a card, so keep it out of the graph.");
  }
  if (findings::is_on()) {
    return findings::report({findings::Kind::kFallback, call.schema.name(), describe(call)});
  }
  if (settings::flag("TORCH_NPU_FALLBACK_CPU_DISABLE").value_or(false)) {
    raise(ops_error(Code::kNotSupported, "The operator ", describe(call),
                    " has no kernel on a card, and TORCH_NPU_FALLBACK_CPU_DISABLE forbids running ",
                    "it on the CPU. Unset that variable, or move the tensors with .cpu()."));
  }
  {
    const std::lock_guard lock(counts_mutex);
    if (++counts[call.schema.name()] > 1) return;
  }
  if (settings::flag("TORCH_NPU_WARNING_DISABLE").value_or(false)) return;
  TORCH_WARN("The operator ", describe(call), " has no kernel on a card, so ",
             is_dry_run ? "there it would fall" : "it falls",
             " back to the CPU, which waits for the stream and copies the tensors both ways. ",
             "torch_npu.npu.cpu_fallback_counts() tells how often.");
}

void run_on_cpu(DeviceIndex device, const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const auto is_view = [](const c10::Argument& each) {
    return each.alias_info() != nullptr && !is_written(each);
  };
  if (!op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU) ||
      std::ranges::any_of(op.schema().returns(), is_view)) {
    raise(ops_error(Code::kNotSupported, "The operator ", op.operator_name(),
                    " has no kernel on a card, and cannot fall back to the CPU."));
  }
  const std::span values = arguments_of(op, stack);
  const size_t base = stack.size() - values.size();
  note_fallback(Call(op, values), /*is_dry_run=*/false);

  std::vector<CpuCopy> copies;
  for (size_t i = 0; i < values.size(); ++i) {
    const c10::Argument& argument = op.schema().arguments()[i];
    if (redirect_to_cpu(values[i], argument, device)) continue;
    convert_tensors(values[i], [&](Tensor tensor) {
      if (!tensor.defined() || !tensor.is_privateuseone()) return tensor;
      auto known =
          std::ranges::find_if(copies, [&](auto& m) { return m.on_device.is_same(tensor); });
      if (known == copies.end()) known = copies.insert(known, {tensor, download(tensor), false});
      known->is_written |= is_updated(argument);
      return known->on_cpu;
    });
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  for (const CpuCopy& copy : copies) {
    if (copy.is_written) write_back(copy);
  }
  for (c10::IValue& result : std::span(stack).subspan(base)) {
    convert_tensors(result, [&](Tensor tensor) {
      if (!tensor.defined()) return tensor;
      for (const CpuCopy& copy : copies) {
        if (copy.is_written && copy.on_cpu.is_same(tensor)) return copy.on_device;
      }
      return tensor.to(c10::Device(kNpu, device));
    });
  }
}

void copy_on_cpu(const Tensor& destination, const Tensor& source) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
  const c10::IValue values[] = {destination, source, false};
  note_fallback(Call(op, values), /*is_dry_run=*/false);
  const Tensor written = download(destination).copy_(download(source));
  span_of(destination).copy_(span_of(written));
}

}  // namespace npu::ops::aclnn

std::map<std::string, int64_t> npu::ops::cpu_fallback_counts() {
  const std::lock_guard lock(aclnn::counts_mutex);
  return aclnn::counts;
}
