#include <torch/csrc/Generator.h>

#include "core/generator.h"
#include "core/memory/allocator.h"
#include "core/runtime/errors.h"
#include "core/runtime/event.h"
#include "python/bindings.h"

namespace npu::python {

void bind_device(py::module_& module) {
  module.def("inventory", [] {
    const driver::Inventory found = inventory();
    return std::pair(found.count, found.problem);
  });
  module.def("initialize", [] {
    check_not_forked();
    initialize();
  });
  module.def("register_operators", register_operators);
  module.def("is_initialized", [] { return is_initialized() && !in_bad_fork(); });
  module.def("in_bad_fork", in_bad_fork);

  module.def("checked_index", [](int64_t index) -> int { return checked_index(index); });
  module.def("select_device", set_device);
  module.def("exchange_device",
             [](int64_t index) -> int { return exchange_device(checked_index(index)); });
  module.def("device_name", [](int64_t index) { return open_device(checked_index(index)).name(); });
  module.def("device_properties", [](int64_t index) {
    const auto found =
        with_torch_errors([&] { return open_device(checked_index(index)).properties(); });
    return std::tuple(found.cube_cores, found.vector_cores, found.l2_bytes, found.uuid);
  });
  module.def(
      "utilization",
      [](int64_t index) {
        return with_torch_errors([&] { return open_device(checked_index(index)).utilization(); });
      },
      WithoutGil());
  module.def("can_access_peer", [](int64_t index, int64_t peer) {
    return with_torch_errors([&] {
      return open_device(checked_index(index)).can_access(open_device(checked_index(peer)));
    });
  });
  module.def(
      "synchronize",
      [](int64_t index) {
        c10::impl::getDeviceGuardImpl(kNpu)->synchronizeDevice(checked_index(index));
      },
      WithoutGil());

  // Streams cross as (id, device index), which is cheaper than an object.
  const auto unpack = [](c10::Stream stream) {
    return std::pair<int64_t, int>(stream.id(), stream.device_index());
  };
  module.def("current_stream",
             [=](int64_t index) { return unpack(current_stream(checked_index(index))); });
  module.def("exchange_stream", [=](int64_t id, int64_t index) {
    return unpack(exchange_stream(c10::Stream::unpack3(id, checked_index(index), kNpu)));
  });
  module.def("find_stream", [](int64_t index, uintptr_t handle) {
    return find_stream(checked_index(index), reinterpret_cast<const void*>(handle));
  });
  // The caller checks that it is an event of this device, and recorded.
  module.def("event_timestamp", [](py::handle event) {
    return static_cast<const Event*>(event_of(event).eventId())->timestamp().count();
  });
  // torch.Event.elapsed_time refuses subclasses. The caller checks that both are events.
  module.def("elapsed_time", [](py::handle start, py::handle end) {
    // First, or PyTorch's advice to wait for the events would win while the stream is busy.
    for (const c10::Event* event : {&event_of(start), &event_of(end)}) {
      if (event->device_type() != kNpu || event->eventId() == nullptr) continue;
      static_cast<const Event*>(event->eventId())->check_not_captured();
    }
    return event_of(start).elapsedTime(event_of(end));
  });
  module.def("erase_stream", [](const at::Tensor& tensor, c10::Stream stream) {
    allocator().erase_stream(tensor.storage().data_ptr(), stream);
  });

  module.attr("MAX_DEVICES") = int{kMaxDevices};
  module.def("default_generator", [](int index) { return default_generator(index); });
}

}  // namespace npu::python
