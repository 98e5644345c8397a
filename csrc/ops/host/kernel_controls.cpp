#include "ops/host/kernel_controls.h"

#include "core/runtime/device.h"
#include "core/runtime/errors.h"
#include "driver/host/faults/faults.h"
#include "ops/host/strict.h"
#include "ops/registration.h"

namespace npu::ops {
namespace {

using at::Tensor;
using c10::IValue;
using std::chrono::milliseconds;

struct HostControls final : driver::OperatorControls {
  void start() override {
    start_strict_mode();
    mark_fused_kernels();
  }

  void init_dump() override {}
  void set_dump(const driver::DumpRequest& request) override {
    if (!request.other_options.empty()) {
      raise(framework_error(Code::kNotSupported, request.config_file, ": the host driver's dump ",
                            "does not have ", c10::Join(", ", request.other_options), "."));
    }
    replace_dump(request.inputs || request.outputs ? std::make_shared<Dump>(request) : nullptr);
  }
  void finalize_dump() override { replace_dump(nullptr); }

  void set_timeout(milliseconds limit) override { timeout = limit; }

  void saturate() override { saturates = true; }
  bool has_overflowed(int device) override { return overflowed[device]; }
  void clear_overflow(int device) override { overflowed[device] = false; }

  void replace_dump(std::shared_ptr<Dump> next) {
    std::unique_lock lock(mutex);
    is_dumping = next != nullptr;
    const std::shared_ptr<Dump> ended = std::exchange(dump, std::move(next));
    lock.unlock();
    if (!ended || ended->missed().empty()) return;
    TORCH_WARN(ended->request().config_file, ": nothing was dumped for ",
               c10::Join(", ", ended->missed()), ". An operator may run as other kernels, as ",
               "linear does as addmm or mm. A dump without \"layer\" shows those that run.");
  }

  std::shared_ptr<Dump> dump_for(const c10::OperatorName& name) {
    std::lock_guard lock(mutex);
    return dump && dump->covers(name) ? dump : nullptr;
  }

  std::mutex mutex;  // Guards `dump`.
  std::shared_ptr<Dump> dump;
  std::atomic<bool> is_dumping{false};
  std::atomic<milliseconds> timeout{};
  bool saturates = false;
  std::array<std::atomic<bool>, kMaxDevices> overflowed{};
};

HostControls& controls = *new HostControls;  // Kernels may run after static destructors.

bool can_saturate(const Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  return tensor.layout() == at::kStrided &&
         (type == at::kHalf || type == at::kBFloat16 || type == at::kFloat);
}

bool is_finite(const Tensor& tensor) {
  return !can_saturate(tensor) || tensor.isfinite().all().item<bool>();
}

// An infinity that the program supplied, as in an attention mask, is no overflow.
bool reads_finite_values(const c10::OperatorHandle& op, std::span<const IValue> arguments) {
  const bool is_copy = op.operator_name().name == "aten::copy_";
  bool all_finite = true;
  for (size_t i = is_copy ? 1 : 0; i < arguments.size(); ++i) {
    if (op.schema().arguments()[i].is_out()) continue;
    if (arguments[i].isDouble()) all_finite &= std::isfinite(arguments[i].toDouble());
    for_each_tensor(arguments[i], [&](const Tensor& each) { all_finite &= is_finite(each); });
  }
  return all_finite;
}

}  // namespace

driver::OperatorControls& host_controls() {
  return controls;
}

bool KernelControls::is_wanted() {
  return controls.is_dumping || controls.saturates || controls.timeout.load().count() > 0 ||
         host::has_device_faults;
}

KernelControls::KernelControls(const c10::OperatorHandle& op, int device,
                               std::span<const IValue> arguments)
    : op_(op), device_(device), dump_(controls.dump_for(op.operator_name())) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = op.schema().arguments()[i];
    if (is_written(argument)) written_.push_back(arguments[i]);
    if (dump_ && dump_->request().inputs && !argument.is_out()) {
      Dump::collect("input." + argument.name(), arguments[i], entries_);
    }
  }
  saturates_ = controls.saturates && reads_finite_values(op, arguments);
  start_ = std::chrono::steady_clock::now();
  if (host::has_device_faults) injection_.emplace(op, device);
}

void KernelControls::finish(std::span<const IValue> results) {
  const auto outputs = results.empty() ? std::span<const IValue>(written_) : results;
  if (injection_) injection_->finish(outputs);
  const auto elapsed = std::chrono::steady_clock::now() - start_;
  size_t index = 0;
  for (const IValue& output : outputs) {
    for_each_tensor(output, [&](const Tensor& each) {
      if (!saturates_ || is_finite(each)) return;
      controls.overflowed[device_] = true;
      each.nan_to_num_();
    });
    if (dump_ && dump_->request().outputs)
      Dump::collect(concat("output.", index++), output, entries_);
  }
  if (dump_) dump_->write(op_.operator_name(), device_, entries_);
  // A kernel on its caller's thread cannot be stopped, so it fails once it has ended.
  if (const milliseconds limit = controls.timeout; limit.count() > 0 && elapsed > limit) {
    raise(ops_error(Code::kTimeout, "The operator ", op_.operator_name(), " ran for ",
                    std::chrono::ceil<milliseconds>(elapsed).count(), " ms on npu:", device_,
                    ", but set_op_timeout_ms allows ", limit.count(), " ms."));
  }
}

}  // namespace npu::ops
