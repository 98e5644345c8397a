#include <torch/csrc/Event.h>
#include <torch/csrc/Generator.h>

#include "core/allocator.h"
#include "core/generator.h"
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
  module.def("select_device", [](int64_t index) {
    check_not_forked();
    select_device(index);
    set_suffix_device(current_device());
  });
  module.def("exchange_device",
             [](int64_t index) -> int { return exchange_device(checked_index(index)); });
  module.def("device_name", [](int64_t index) { return open_device(checked_index(index)).name(); });
  module.def(
      "synchronize", [](int64_t index) { synchronize_device(checked_index(index)); }, WithoutGil());

  // Streams cross as (id, device index), which is cheaper than an object.
  const auto unpack = [](c10::Stream stream) {
    return std::pair<int64_t, int>(stream.id(), stream.device_index());
  };
  module.def("current_stream",
             [=](int64_t index) { return unpack(current_stream(checked_index(index))); });
  module.def("exchange_stream", [=](int64_t id, int64_t index) {
    return unpack(exchange_stream(c10::Stream::unpack3(id, checked_index(index), kNpu)));
  });
  // torch.Event.elapsed_time refuses subclasses. The caller checks that both are events.
  module.def("elapsed_time", [](py::handle start, py::handle end) {
    return reinterpret_cast<THPEvent*>(start.ptr())
        ->event.elapsedTime(reinterpret_cast<THPEvent*>(end.ptr())->event);
  });
  module.def("erase_stream", [](const at::Tensor& tensor, c10::Stream stream) {
    allocator().erase_stream(tensor.storage().data_ptr(), stream);
  });

  module.attr("MAX_DEVICES") = int{kMaxDevices};
  module.def("default_generator", [](int index) { return default_generator(index); });
}

}  // namespace npu::python
