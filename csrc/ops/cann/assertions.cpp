// The vendor has no kernel that fails on request. So each assertion counts its failures on the
// device and copies the count to pinned memory, where the device's `Fault` looks for a change.
//
// Threads: any may assert or poll. The mutex guards adding counters, and polling takes no lock.
#include "ops/cann/assertions.h"

#include <ATen/ops/atleast_1d.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include "core/runtime/stream.h"
#include "driver/cann/runtime/installation.h"
#include "ops/cann/model_step.h"
#include "ops/common/known_values.h"

namespace npu::ops::aclnn {
namespace {

// Each stream has its own, since two would overwrite each other's counts.
struct Counter {
  const c10::Stream stream;
  const std::string message;
  const Tensor on_device;
  int32_t* const on_host;
  Counter* const next;
  std::atomic<int32_t> reported{0};
};

// Those of one device. They stay for good, as graphs refer to them.
class Counters final : driver::Fault::Probe {
 public:
  Counter& find(c10::Stream stream, const std::string& message) {
    const std::lock_guard lock(mutex_);
    for (Counter* each = first_; each != nullptr; each = each->next) {
      if (each->stream == stream && each->message == message) return *each;
    }
    const Tensor count = resident(stream.device_index(), at::zeros({1}, at::kInt));
    auto* copy = new (chosen_driver().allocate_pinned(sizeof(int32_t))) int32_t(0);
    if (first_ == nullptr) {
      fault_ = &open_device(stream.device_index()).fault();
      fault_->watch(*this);
    }
    return *(first_ = new Counter{stream, message, count, copy, first_});
  }

 private:
  void poll() override {
    if (cann::has_runtime_stopped()) return;  // The pinned memory went with it.
    for (Counter* each = first_; each != nullptr; each = each->next) {
      const int32_t count = std::atomic_ref(*each->on_host).load();
      if (count == each->reported) continue;
      // In this order, so that another thread cannot find neither the change nor the error.
      fault_->set(ops_error(Code::kValue, "On ", each->stream.device(), ": ", each->message,
                            " Kernels run later than they are called, so set ",
                            "ASCEND_LAUNCH_BLOCKING=1 to find the call."),
                  this);
      each->reported = count;
    }
  }

  std::mutex mutex_;
  std::atomic<Counter*> first_{nullptr};
  driver::Fault* fault_ = nullptr;
};

}  // namespace

void assert_none(const Tensor& failures, const std::string& message) {
  if (failures.numel() == 0) return;
  static auto& by_device = *new std::array<Counters, kMaxDevices>;
  const c10::Stream stream = current_stream(failures.device().index());
  const Counter& counter = by_device[stream.device_index()].find(stream, message);
  const Tensor has_failed = failures.numel() == 1 ? failures.view(1) : fresh(failures, {1});
  if (failures.numel() > 1) Any(failures.reshape(-1), {0}, true, has_failed);
  Add(counter.on_device, has_failed, at::Scalar(1), counter.on_device);
  enqueue_on(stream, [&](driver::Stream& target) {
    target.copy(counter.on_host, counter.on_device.const_data_ptr(), sizeof(int32_t),
                driver::CopyKind::kDeviceToHost);
  });
}

Tensor checked_indices(const Call& call, const Tensor& indices, int64_t begin, int64_t end,
                       std::optional<int64_t> ignored) {
  if (indices.numel() == 0 || is_known_within(indices, begin, end)) return indices;
  if (indices.scalar_type() == at::kInt) end = std::min(end, int64_t{INT32_MAX} + 1);
  const Tensor given = at::atleast_1d(without_repeats(indices));
  Tensor safe = fresh(given);
  Clamp(given, at::Scalar(begin), at::Scalar(end - 1), safe);
  if (ignored) safe = at::where(given.eq(*ignored), given, safe);
  const Tensor was_moved = fresh(given, given.sizes(), at::kBool);
  NeTensor(given, safe, was_moved);
  assert_none(was_moved, call.schema.name() + " was given an index out of range.");
  return indices.dim() == 0 ? safe.squeeze() : safe.expand(indices.sizes());
}

}  // namespace npu::ops::aclnn
