// For torch.autograd.profiler without Kineto, which puts an event before and after each operator.
#include <c10/util/ApproximateClock.h>
#include <torch/csrc/profiler/stubs/base.h>

#include "core/runtime/errors.h"
#include "core/runtime/event.h"
#include "profiler/trace.h"

namespace npu::trace {
namespace {

using torch::profiler::impl::ProfilerVoidEventStub;

class Stubs final : public torch::profiler::impl::ProfilerStubs {
 public:
  bool enabled() const override { return true; }

  void record(DeviceIndex* device, ProfilerVoidEventStub* event, int64_t* cpu_ns) const override {
    const c10::Stream stream = current_stream(-1);
    if (device != nullptr) *device = stream.device_index();
    if (cpu_ns != nullptr) *cpu_ns = c10::getTime();
    *event = std::make_shared<Event>(stream, /*timing=*/true);
  }

  // In microseconds.
  float elapsed(const ProfilerVoidEventStub* first,
                const ProfilerVoidEventStub* second) const override {
    const auto& start = *static_cast<const Event*>(first->get());
    const auto& end = *static_cast<const Event*>(second->get());
    start.synchronize();
    end.synchronize();
    return static_cast<float>(1000 * start.milliseconds_until(end));
  }

  void onEachDevice(std::function<void(int)> visit) const override {
    for (DeviceIndex index = 0; index < kMaxDevices; ++index) {
      if (is_open(index)) visit(index);
    }
  }

  void synchronize() const override { synchronize_device(-1); }

  void mark(const char*) const override { refuse_marks(); }
  void rangePush(const char*) const override { refuse_marks(); }
  void rangePop() const override { refuse_marks(); }

 private:
  static void refuse_marks() {
    raise(framework_error(Code::kNotSupported,
                          "No outside tool receives marks of npu. Use torch.profiler."));
  }
};

}  // namespace

void register_stubs() {
  torch::profiler::impl::registerPrivateUse1Methods(new Stubs);
}

}  // namespace npu::trace
