#include <pybind11/chrono.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "distributed/bootstrap/job_secret.h"
#include "distributed/progress/flight_recorder.h"
#include "distributed/watchdog/as_json.h"
#include "distributed/watchdog/jobs.h"
#include "python/bindings.h"

namespace npu::python {
namespace {

void set_job_joiner(const py::function& join) {
  watchdog::python_hooks().call_site = find_call_site;
  watchdog::python_hooks().join_job = [join](const c10::intrusive_ptr<c10d::Store>& store,
                                             const hccl::GroupIdentity& group, bool is_default,
                                             std::chrono::milliseconds timeout) {
    const py::gil_scoped_acquire gil;
    auto [board, ranks, is_shared] =
        join(store, group.name, group.global_ranks, group.rank, is_default, timeout)
            .cast<std::tuple<std::string, std::vector<int>, bool>>();
    return watchdog::Placement{board, std::move(ranks), is_shared};
  };
}

// PyTorch's own `call_boxed` keeps the GIL. Gloo's threads may want that while they hold its lock.
py::object call_kernel(const c10::SafeKernelFunction& kernel, c10::DispatchKeySet keys,
                       const py::args& arguments) {
  const c10::OperatorHandle& op = kernel.opHandle();
  auto stack = torch::jit::createStackForSchema(op.schema(), arguments, {}, std::nullopt);
  {
    const py::gil_scoped_release without_gil;
    kernel.callBoxed(op, keys, &stack);
  }
  return torch::jit::createPyObjectForStack(std::move(stack));
}

}  // namespace

void bind_watchdog(py::module_& module) {
  module.def("_set_job_joiner", set_job_joiner);
  module.def("_job_secret", [](const c10::intrusive_ptr<c10d::Store>& store) {
    return py::bytes(hccl::job_secret(store));
  });
  module.def("_call_kernel", call_kernel);
  module.def("_set_label", exchange_label);
  module.def("_set_process_ending", watchdog::set_process_ending);
  module.def("_publish_state", watchdog::publish_all_jobs, WithoutGil());
  module.def("_close_shared_jobs", watchdog::close_shared_jobs, WithoutGil());
  module.def("_recorder_trace", [] {
    check_not_forked();
    return py::bytes(as_json(watchdog::flight_recorder().trace()));
  });
}

}  // namespace npu::python
